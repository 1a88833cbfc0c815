// The Hopper MLA decode kernel for up to 16 rows: one persistent CTA per SM, whose warps use mma.sync.
//
//   producer warp, or several under key lists -> three QK warps -> softmax warp -> four PV warps
//
// Its tiles are a quarter of the 64-row kernel's (../mla), so it starts and ends sooner, and splits the keys more
// evenly.
#pragma once

#include "cuda/common/queries.cuh"
#include "cuda/sm90/slim_mla/listed_producer.cuh"
#include "cuda/sm90/slim_mla/producer.cuh"
#include "cuda/sm90/slim_mla/pv_warp.cuh"
#include "cuda/sm90/slim_mla/qk_warp.cuh"
#include "cuda/sm90/slim_mla/softmax_warp.cuh"

namespace heedful::sm90::slim_mla {

// RoPE's code is long. In the scheduler it lies after all that a usual call runs.
template <Config kConfig>
HEEDFUL_DEVICE void rotate_queries(const gpu::Call& call, Shared<kConfig>& shared, const core::WorkItem& item) {
  gpu::convert_queries<false, !kConfig.listed>([&](int row, int byte) { return shared.q_rope.at(row, byte); },
                                               kConfig.type, kConfig.type, call, item,
                                               {arch::lane(), arch::kWarpThreads});
  __syncwarp();
  arch::named_barrier_arrive(kRopesReady, kRopeThreads);
  arch::named_barrier_sync(kRopesTaken, kRopeThreads);
}

// A warp makes each item as soon as the one before is there.
template <Config kConfig>
HEEDFUL_DEVICE void schedule(const ParametersOf<kConfig.listed>& parameters, Shared<kConfig>& shared) {
  ItemQueueState state;
  for (bool has_item = arch::uniform(shared.items.starts_full()) != 0;; has_item = true) {
    if (has_item) {
      const core::WorkItem* const item = shared.items.open(state);
      if (item == nullptr) return;
      if (parameters.call.problem.rotary) rotate_queries(parameters.call, shared, *item);
      shared.items.close(state);
    }
    shared.publish(state, parameters);
  }
}

template <Config kConfig>
HEEDFUL_DEVICE void run_cta(const ParametersOf<kConfig.listed>& parameters) {
  auto& shared = arch::dynamic_shared<Shared<kConfig>>();
  if (threadIdx.x == kThreads<kConfig> - 1) {
    shared.init();
    if constexpr (!kConfig.listed) {
      arch::prefetch_tensor_map(parameters.latent_map.map);
      arch::prefetch_tensor_map(parameters.rope_map.map);
    }
  }
  // Q's channels past the RoPE dim are zeroed once, and never written again.
  if (threadIdx.x < sizeof(shared.q_rope) / sizeof(uint4))
    reinterpret_cast<uint4*>(shared.q_rope.bytes)[threadIdx.x] = {};
  if constexpr (kConfig.listed) {
    if (arch::warp() == 0) shared.lists.at->passes.init();
    if (threadIdx.x == arch::kWarpThreads) shared.init_lists(parameters.call.problem.v.dtype);
  }
  shared.publish_first(parameters);
  const int warp = arch::warp();
  if (arch::comes_first(warp >= kFirstProducerWarp)) {
    if constexpr (kConfig.listed) {
      ListedProducer<kConfig>(parameters, shared).run(warp);
    } else {
      Producer<kConfig>(parameters, shared).run();
    }
  } else if (arch::comes_first(warp >= kPvWarps && warp < kSoftmaxWarp)) {
    QkWarp<kConfig>(parameters.call, shared, warp - kPvWarps).run();
  } else if (arch::comes_first(warp == kSoftmaxWarp)) {
    SoftmaxWarp<kConfig>(parameters.call, shared).run();
  } else if (arch::comes_first(warp < kPvWarps)) {
    PvWarp<kConfig>(parameters.call, shared, warp).run();
  } else {
    schedule(parameters, shared);
  }
  gpu::outlast_predecessor();
}

template <core::DType kType, size_t kIndex>
inline constexpr Config kConfigAt = configs<kType>()[kIndex];

// nvcc cannot launch a kernel whose template argument is a struct.
template <core::DType kType, size_t kIndex>
__global__ void __launch_bounds__(kThreads<kConfigAt<kType, kIndex>>, 1)
    kernel(const __grid_constant__ ParametersOf<kConfigAt<kType, kIndex>.listed> parameters) {
  run_cta<kConfigAt<kType, kIndex>>(parameters);
}

template <core::DType kType>
std::span<const Instance> instances() {
  static const auto list =
      gpu::list_instances<Instance, true, configs<kType>().size()>([]<size_t kIndex>(std::index_sequence<kIndex>) {
        constexpr Config kConfig = kConfigAt<kType, kIndex>;
        static_assert(sizeof(Shared<kConfig>) <= kMaxSharedBytes);
        const auto* const function = reinterpret_cast<const void*>(kernel<kType, kIndex>);
        return Instance{kConfig, name_of(kConfig), {function, kThreads<kConfig>, sizeof(Shared<kConfig>)}};
      });
  return list;
}

}  // namespace heedful::sm90::slim_mla
