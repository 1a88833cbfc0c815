// The Hopper prefill kernel: one persistent, warp-specialised CTA per SM. Its producer warpgroup has a scheduler warp,
// an epilogue warp, and a warp each to load K and V. Another may convert FP8 or gather listed keys, and two or three
// are wgmma consumers.
#pragma once

#include "cuda/sm90/prefill/consumer.cuh"
#include "cuda/sm90/prefill/converter.cuh"
#include "cuda/sm90/prefill/epilogue_warp.cuh"
#include "cuda/sm90/prefill/listed_producer.cuh"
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
  // The kernel before this one has waited for the verdict.
  if (kConfig.sparse && gpu::is_void(parameters.call)) {
    arch::pdl_launch_dependents();
    return gpu::outlast_predecessor();
  }
  auto& shared = arch::dynamic_shared<Shared<kConfig>>();

  // Two named barriers tell that the mbarriers are initialised: one the scheduler, and one all other warps.
  constexpr int kSchedulerMayStart = 14;
  constexpr int kOthersMayStart = 15;
  constexpr int kOtherWarps = (kThreads<kConfig> / arch::kWarpThreads) - 1;
  const int warp = arch::warp();
  if (warp != 0 && arch::elect_one()) shared.template init_barriers<kOtherWarps>(warp - 1, parameters.cluster);
  __syncwarp();
  if (parameters.cluster > 1) arch::arrive_at_cluster();
  if (warp != 0) {
    arch::named_barrier_sync(kOthersMayStart, kOtherWarps * arch::kWarpThreads);
    if (warp == 1) arch::named_barrier_arrive(kSchedulerMayStart, 2 * arch::kWarpThreads);
    if (parameters.cluster > 1) arch::wait_for_cluster();
  }

  const int consumer = (warp / kWarpgroupWarps) - kConfig.producer_warpgroups();
  if (arch::comes_first(consumer < 0)) {
    arch::release_registers_down_to<kProducerRegisters>();
    if (warp == 0) {
      Scheduler<kConfig>(parameters, shared).run([&] {
        arch::named_barrier_sync(kSchedulerMayStart, 2 * arch::kWarpThreads);
        if (parameters.cluster > 1) arch::wait_for_cluster();
      });
    } else if (warp == 1) {
      EpilogueWarp<kConfig>(parameters, shared).run();
    } else if constexpr (kConfig.listed) {
      if (warp >= kWarpgroupWarps) {
        ListedProducer<kConfig>(parameters, shared, warp >= kWarpgroupWarps + kListingWarps).run();
      } else {
        find_keys(parameters, shared);
      }
    } else if (!kConfig.converts_values() || warp < kWarpgroupWarps) {
      Producer<kConfig>(parameters, shared, warp == 2).run();
    } else if constexpr (kConfig.converts_values()) {
      if (wait_for_work<kConfig>(parameters.call)) Converter<kConfig>(parameters, shared).run();
    }
  } else {
    arch::claim_registers_up_to<kConsumerRegisters>();
    // A general kernel's producers spill the address, so its consumers get one that ptxas takes for another.
    Shared<kConfig>& own = (&shared)[kConfig.general ? arch::opaque_zero() : 0];
    Consumer<kConfig, kConsumerRegisters>(parameters, own, consumer, warp % kWarpgroupWarps).run();
  }
  // A CTA's barriers must outlive the last arrival from the other CTA of its cluster.
  if (parameters.cluster > 1) arch::cluster_sync();
}

template <core::DType kType, size_t kIndex>
inline constexpr Config kConfigAt = configs<kType>()[kIndex];

template <core::DType kType, size_t kIndex>
using ParametersAt = ParametersOf<kConfigAt<kType, kIndex>.sparse, kConfigAt<kType, kIndex>.listed>;

// nvcc cannot launch a kernel whose template argument is a struct.
template <core::DType kType, size_t kIndex>
__global__ void __launch_bounds__(kThreads<kConfigAt<kType, kIndex>>, 1)
    kernel(const __grid_constant__ ParametersAt<kType, kIndex> parameters) {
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
