// The Hopper MLA decode kernel for up to 16 rows: one persistent CTA per SM, whose warps use mma.sync.
//
//   producer warp -> three QK warps -> four PV warps
//
// Its tiles are a quarter of the 64-row kernel's (../mla), so it starts and ends sooner, and splits the keys more
// evenly.
#pragma once

#include "cuda/pipeline/first_item.cuh"
#include "cuda/sm90/slim_mla/prefetcher.cuh"
#include "cuda/sm90/slim_mla/producer.cuh"
#include "cuda/sm90/slim_mla/pv_warp.cuh"
#include "cuda/sm90/slim_mla/qk_warp.cuh"

namespace heedful::sm90::slim_mla {

// Every warp but the prefetcher runs this.
template <core::DType kType>
HEEDFUL_DEVICE void attend(const Parameters& parameters, const gpu::DecodeCall& call, Shared& shared, int warp) {
  if (threadIdx.x == (kProducerWarp * arch::kWarpThreads) - 1) shared.init();
  // Q's channels past the RoPE dim are zeroed once, and never written again.
  if (threadIdx.x < sizeof(shared.q_rope) / sizeof(uint4))
    reinterpret_cast<uint4*>(shared.q_rope.bytes)[threadIdx.x] = {};
  const auto make_item = [&](gpu::DecodeItem& item) { shared.make_next_item(call, parameters.key_grid, item); };
  publish_first_item<kItemWarps, kTileKeys>(call, shared, shared.score_slices, make_item,
                                            [&](const gpu::DecodeItem& speculated) {
                                              if (warp != kProducerWarp) return;
                                              start_prefetcher(shared, speculated);
                                              // The page table's read then overlaps the lengths'.
                                              arch::pdl_wait();
                                              prefetch_first_pages(call, speculated);
                                            });
  if (warp == kProducerWarp) {
    Producer<kType>(parameters, call, shared).run();
  } else if (warp < kPvWarps) {
    PvWarp<kType>(parameters, call, shared, warp).run();
  } else {
    QkWarp<kType>(call, shared, warp - kPvWarps).run();
  }
}

template <Config kConfig>
HEEDFUL_DEVICE void run_cta(const Parameters& parameters) {
  auto& shared = arch::dynamic_shared<Shared>();
  const gpu::DecodeCall& call = gpu::as_plain_step_if<kConfig.plain_step>(parameters.call, kConfig.step_types());
  arch::pdl_launch_dependents();
  arch::prefetch_parameters<kThreads>(parameters);
  const int warp = arch::warp();
  if (warp < kItemWarps) {
    attend<kConfig.type>(parameters, call, shared, warp);
  } else if (warp == kPrefetcherWarp) {
    if (arch::elect_one()) {
      arch::prefetch_tensor_map(parameters.latent_map.map);
      arch::prefetch_tensor_map(parameters.rope_map.map);
    }
    __syncwarp();
    if (speculates_first_item<kItemWarps>(call)) run_prefetcher<kConfig.type>(parameters, call, shared);
  }
  arch::named_barrier_sync(kEndBarrier, kThreads);
  shared.own_partials.combine<kWarps>(parameters.counters, call);
}

// nvcc cannot launch a kernel whose template argument is a struct.
template <core::DType kType, size_t kIndex>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Parameters parameters) {
  run_cta<configs(kType)[kIndex]>(parameters);
}

template <core::DType kType>
std::span<const Instance> instances() {
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  static const auto list = gpu::list_instances<Instance, kType == core::DType::kFloat16, configs(kType).size()>(
      []<size_t kIndex>(std::index_sequence<kIndex>) {
        constexpr Config kConfig = configs(kType)[kIndex];
        return Instance{kConfig,
                        name_of(kConfig),
                        {reinterpret_cast<const void*>(kernel<kType, kIndex>), kThreads, sizeof(Shared)}};
      });
  return list;
}

}  // namespace heedful::sm90::slim_mla
