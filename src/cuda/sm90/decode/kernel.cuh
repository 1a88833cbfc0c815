// The Hopper decode kernel: one persistent CTA per SM, whose producer warps stream K and V to mma.sync consumer warps
// without a pause between items. It is made for few rows, but takes every option and any length.
#pragma once

#include "cuda/pipeline/first_item.cuh"
#include "cuda/sm90/decode/consumer.cuh"
#include "cuda/sm90/decode/producer.cuh"

namespace heedful::sm90::decode {

template <Config kConfig>
HEEDFUL_DEVICE void run_cta(const Parameters& parameters) {
  constexpr int kProducerRegisters = 104;
  constexpr int kConsumerRegisters = 200;
  auto& shared = arch::dynamic_shared<Shared<kConfig>>();
  if (threadIdx.x == kThreads - 1) shared.init();
  // Q's channels past the head dim are zeroed once, and never written again.
  for (uint32_t chunk = threadIdx.x; chunk < sizeof(shared.q) / sizeof(uint4); chunk += kThreads) {
    reinterpret_cast<uint4*>(shared.q.bytes)[chunk] = {};
  }
  publish_first_item<kWarps, kConfig.tile_keys()>(parameters.call, shared, shared.results, [&](gpu::DecodeItem& item) {
    shared.make_next_item(parameters.call, item);
  });

  const int warp = arch::warp();
  if (warp < kProducerWarps) {
    arch::release_registers_down_to<kProducerRegisters>();
    load_tiles(parameters.call, shared, warp);
    // Under PDL the next kernel waits only for this one, so this one must not end before its predecessor. The grid's
    // last CTA does the waiting, since it holds up no other CTA.
    if (blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1) arch::pdl_wait();
  } else {
    arch::claim_registers_up_to<kConsumerRegisters>();
    Consumer<kConfig>(parameters, shared, warp - kProducerWarps).run();
    if constexpr (kConfig.cooperative_combine) {
      sync_consumers();
      shared.own_partials.template combine<kConsumerWarps>(parameters.counters, parameters.call, kProducerWarps);
    }
  }
}

// nvcc cannot launch a kernel whose template argument is a struct.
template <core::DType kType, size_t kIndex>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Parameters parameters) {
  constexpr Config kConfig = configs(kType)[kIndex];
  arch::pdl_launch_dependents();
  arch::prefetch_parameters<kThreads>(parameters);
  run_cta<kConfig>(gpu::as_plain_step_if<kConfig.variant == Variant::kPlainStep>(parameters, kConfig.step_types()));
}

template <core::DType kType>
std::span<const Instance> instances() {
  // A sample build keeps FP16's smallest dim, without which no call with FP8 queries has a kernel.
  constexpr size_t kCount = HEEDFUL_KERNEL_SAMPLE && kType == core::DType::kFloat16 ? 2 : configs(kType).size();
  static const auto list = gpu::list_instances<Instance, true, kCount>([]<size_t kIndex>(std::index_sequence<kIndex>) {
    constexpr Config kConfig = configs(kType)[kIndex];
    static_assert(sizeof(Shared<kConfig>) <= kMaxSharedBytes);
    return Instance{kConfig,
                    name_of(kConfig),
                    {reinterpret_cast<const void*>(kernel<kType, kIndex>), kThreads, sizeof(Shared<kConfig>)}};
  });
  return list;
}

}  // namespace heedful::sm90::decode
