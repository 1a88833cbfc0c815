// The Hopper decode kernel: one persistent block per multiprocessor, whose loaders stream K and V without a pause
// between items. It is made for few rows, but takes every option and any length.
#pragma once

#include "cuda/instances.hpp"
#include "cuda/sm90/decode/consumer.cuh"
#include "cuda/sm90/decode/loader.cuh"

namespace heedful::sm90::decode {

template <Config kConfig>
HEEDFUL_DEVICE void run_block(const Parameters& parameters) {
  extern __shared__ __align__(arch::kSwizzlePeriodBytes) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<kConfig>*>(shared_bytes);

  arch::let_next_kernel_start();
  if (threadIdx.x == 0) shared.init_barriers();
  // The channels past the head's dim stay zero for good.
  for (uint32_t chunk = threadIdx.x; chunk < sizeof(shared.q) / sizeof(uint4); chunk += kThreads) {
    reinterpret_cast<uint4*>(shared.q.bytes)[chunk] = {};
  }
  arch::wait_for_earlier_kernels();
  const bool bad_offsets =
      parameters.plan == nullptr && gpu::has_bad_offsets(parameters.problem.batching, parameters.errors);
  find_stretch(parameters, shared, bad_offsets);

  const int warp = arch::warp();
  if (warp < kLoaderWarps) {
    load_tiles(parameters, shared, bad_offsets, warp);
  } else {
    Consumer<kConfig>(parameters, shared, warp - kLoaderWarps).run();
  }
}

// nvcc cannot launch a kernel whose template argument is a struct.
template <core::DType kType, size_t kIndex>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Parameters parameters) {
  run_block<configs(kType)[kIndex]>(parameters);
}

template <core::DType kType>
std::span<const Instance> instances() {
  static const auto list =
      gpu::list_instances<Instance, kType, configs(kType).size()>([]<size_t kIndex>(std::index_sequence<kIndex>) {
        constexpr Config kConfig = configs(kType)[kIndex];
        static_assert(sizeof(Shared<kConfig>) <= kMostSharedBytes);
        return Instance{kConfig,
                        name_of(kConfig),
                        {reinterpret_cast<const void*>(kernel<kType, kIndex>), kThreads, sizeof(Shared<kConfig>)}};
      });
  return list;
}

}  // namespace heedful::sm90::decode
