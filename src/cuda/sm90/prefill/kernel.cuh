// The Hopper prefill kernel: one persistent block per multiprocessor, whose warps each keep one role.
#pragma once

#include "cuda/instances.hpp"
#include "cuda/sm90/prefill/consumer.cuh"
#include "cuda/sm90/prefill/loaders.cuh"
#include "cuda/sm90/prefill/scheduler.cuh"

namespace heedful::sm90::prefill {

template <Config kConfig>
inline constexpr int kThreads = (1 + kConfig.consumers) * arch::kWarpgroupThreads;

template <Config kConfig>
HEEDFUL_DEVICE void run_block(const Parameters& parameters) {
  // A thread's registers after the producers have handed theirs over; all of them sum to the file's 512.
  constexpr int kProducerRegisters = kConfig.consumers == 2 ? 40 : 32;
  constexpr int kConsumerRegisters = kConfig.consumers == 2 ? 232 : 160;
  extern __shared__ __align__(arch::kSwizzlePeriodBytes) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<kConfig>*>(shared_bytes);

  arch::let_next_kernel_start();
  if (threadIdx.x == 0) {
    shared.init_barriers(parameters.cluster);
    arch::publish_barriers();
  }
  __syncthreads();
  if (parameters.cluster > 1) arch::cluster_sync();

  const int warp = arch::warp();
  if (warp < kWarpgroupWarps) {
    arch::release_registers_down_to<kProducerRegisters>();
    if (warp == 0) {
      schedule_items(parameters, shared);
    } else if (warp == 1) {
      load_queries(parameters, shared);
    } else if (warp == 2) {
      load_tiles<true>(parameters, shared, parameters.k_map, shared.k, shared.k_handover);
    } else {
      load_tiles<false>(parameters, shared, parameters.v_map, shared.v, shared.v_handover);
    }
  } else {
    arch::claim_registers_up_to<kConsumerRegisters>();
    Consumer<kConfig>(parameters, shared, (warp / kWarpgroupWarps) - 1, warp % kWarpgroupWarps).run();
  }
  // A block's barriers must outlive its partner's last arrival on them.
  if (parameters.cluster > 1) arch::cluster_sync();
}

// nvcc cannot launch a kernel whose template argument is a struct.
template <core::DType kType, size_t kIndex>
__global__ void __launch_bounds__(kThreads<configs(kType)[kIndex]>, 1)
    kernel(const __grid_constant__ Parameters parameters) {
  run_block<configs(kType)[kIndex]>(parameters);
}

template <core::DType kType>
std::span<const Instance> instances() {
  static const auto list =
      gpu::list_instances<Instance, kType, configs(kType).size()>([]<size_t kIndex>(std::index_sequence<kIndex>) {
        constexpr Config kConfig = configs(kType)[kIndex];
        static_assert(sizeof(Shared<kConfig>) <= kMostSharedBytes);
        return Instance{
            kConfig,
            name_of(kConfig),
            {reinterpret_cast<const void*>(kernel<kType, kIndex>), kThreads<kConfig>, sizeof(Shared<kConfig>)}};
      });
  return list;
}

}  // namespace heedful::sm90::prefill
