// The prefetcher warp, which does the speculative prefetch of the first item into L2 (pipeline/first_item.cuh).
#pragma once

#include "cuda/pipeline/first_item.cuh"
#include "cuda/sm90/slim_mla/cache_boxes.cuh"

namespace heedful::sm90::slim_mla {

HEEDFUL_DEVICE void sync_with_prefetcher() {
  arch::barrier_sync_from_anywhere(kPrefetcherBarrier, 2 * arch::kWarpThreads);
}

// The producer warp calls this to pass the speculated item to the prefetcher.
HEEDFUL_DEVICE void start_prefetcher(Shared& shared, const gpu::DecodeItem& speculated) {
  if (arch::lane() == 0) shared.speculated = speculated;
  __syncwarp();
  sync_with_prefetcher();
}

// The prefetcher loads each tile's ropes only to learn when the tile has arrived. Unthrottled prefetches would fill the
// queues to L2, and hold up the previous kernel's combine and this CTA's loads of Q.
template <core::DType kType>
HEEDFUL_DEVICE void run_prefetcher(const Parameters& parameters, const gpu::DecodeCall& call, Shared& shared) {
  sync_with_prefetcher();
  const gpu::DecodeItem& item = shared.speculated;
  if (arch::uniform(item.work.sequence) == gpu::DecodeItem::kNoMore) return;
  prefetch_query(call, item.work, arch::lane());
  const int tiles = min(arch::uniform(item.tiles.count), call.speculative_bytes / kTileBytes);
  CacheBoxes<kType> boxes(parameters, call.problem);
  PipelineState<kTilesInFlight> stage;
#pragma unroll 1
  for (int iteration = 0; iteration < tiles + kTilesInFlight; ++iteration, stage.advance()) {
    arch::Barrier& full = shared.prefetched_full[stage.index()];
    full.wait(stage.phase() ^ 1U);
    if (iteration >= tiles) continue;  // these iterations only wait: the CTA must outlive its loads
    boxes.advance(item, iteration);
    __syncwarp();
    if (boxes.lane_owns(iteration)) {
      boxes.prefetch_latents();
      full.arrive_expecting(sizeof(Panel));
      boxes.load_ropes(shared.prefetched[stage.index()], full, arch::Reuse::kLikely);
    }
    __syncwarp();
  }
}

}  // namespace heedful::sm90::slim_mla
