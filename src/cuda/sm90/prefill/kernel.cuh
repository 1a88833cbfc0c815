// The Hopper prefill kernel: one persistent, warp-specialised CTA per SM. Its producer warpgroup has a scheduler warp,
// an epilogue warp, and a warp each to load K and V. Another may convert FP8, and two or three are wgmma consumers.
#pragma once

#include "cuda/sm90/prefill/consumer.cuh"
#include "cuda/sm90/prefill/converter.cuh"
#include "cuda/sm90/prefill/epilogue_warp.cuh"
#include "cuda/sm90/prefill/producers.cuh"
#include "cuda/sm90/prefill/scheduler.cuh"

namespace heedful::sm90::prefill {

template <Config kConfig>
inline constexpr int kThreads = (kConfig.producer_warpgroups() + kConfig.consumers) * arch::kWarpgroupThreads;

template <Config kConfig>
HEEDFUL_DEVICE void run_cta(const Parameters& parameters) {
  // These are registers per thread, after the producers have given theirs up. The warpgroups have at most 512 in all.
  constexpr int kProducerRegisters = kConfig.consumers == 3 ? 32 : 40;
  constexpr int kConsumerRegisters =
      (512 - (kConfig.producer_warpgroups() * kProducerRegisters)) / kConfig.consumers / 8 * 8;
  auto& shared = arch::dynamic_shared<Shared<kConfig>>();

  arch::prefetch_parameters<kThreads<kConfig>>(parameters);
  if (threadIdx.x == 0) {
    shared.init_barriers(parameters.cluster);
    arch::publish_barriers();
  }
  __syncthreads();
  if (parameters.cluster > 1) arch::cluster_sync();

  const int warp = arch::warp();
  const int consumer = (warp / kWarpgroupWarps) - kConfig.producer_warpgroups();
  if (consumer < 0) {
    arch::release_registers_down_to<kProducerRegisters>();
    if (warp == 0) {
      schedule_items(parameters, shared);
    } else if (warp == 1) {
      EpilogueWarp<kConfig>(parameters, shared).run();
    } else if (warp == 2) {
      Producer<kConfig, true>(parameters, shared).run();
    } else if (warp == 3) {
      Producer<kConfig, false>(parameters, shared).run();
    } else if constexpr (kConfig.converts_values()) {
      Converter<kConfig>(parameters, shared).run();
    }
  } else {
    arch::claim_registers_up_to<kConsumerRegisters>();
    Consumer<kConfig, kConsumerRegisters>(parameters, shared, consumer, warp % kWarpgroupWarps).run();
  }
  // A CTA's barriers must outlive the last arrival from the other CTA of its cluster.
  if (parameters.cluster > 1) arch::cluster_sync();
}

template <core::DType kType, size_t kIndex>
inline constexpr Config kConfigAt = configs<kType>()[kIndex];

// nvcc cannot launch a kernel whose template argument is a struct.
template <core::DType kType, size_t kIndex>
__global__ void __launch_bounds__(kThreads<kConfigAt<kType, kIndex>>, 1)
    kernel(const __grid_constant__ Parameters parameters) {
  run_cta<kConfigAt<kType, kIndex>>(parameters);
}

template <core::DType kType>
std::span<const Instance> instances() {
  static const auto list = gpu::list_instances<Instance, kType == core::DType::kBFloat16, configs<kType>().size()>(
      []<size_t kIndex>(std::index_sequence<kIndex>) {
        constexpr Config kConfig = kConfigAt<kType, kIndex>;
        static_assert(sizeof(Shared<kConfig>) <= kMaxSharedBytes);
        return Instance{
            kConfig,
            name_of(kConfig),
            {reinterpret_cast<const void*>(kernel<kType, kIndex>), kThreads<kConfig>, sizeof(Shared<kConfig>)}};
      });
  return list;
}

}  // namespace heedful::sm90::prefill
