// The scout warp, which has L2 fetch the first item as it was guessed (pipeline/first_item.cuh).
#pragma once

#include "cuda/pipeline/first_item.cuh"
#include "cuda/sm90/slim_mla/cache_boxes.cuh"

namespace heedful::sm90::slim_mla {

HEEDFUL_DEVICE void sync_with_prefetcher() {
  arch::barrier_sync_from_anywhere(kPrefetcherBarrier, 2 * arch::kWarpThreads);
}

// For one other warp.
HEEDFUL_DEVICE void start_prefetcher(Shared& shared, const gpu::DecodeItem& speculated) {
  if (arch::lane() == 0) shared.speculated = speculated;
  __syncwarp();
  sync_with_prefetcher();
}

// It loads each tile's ropes, only to learn when the tile has arrived. Prefetches with no such brake would fill the
// queues to L2, and hold up the merge of the kernel before and this block's queries.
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
    if (iteration >= tiles) continue;  // the block must outlive its loads
    boxes.advance(item, iteration);
    __syncwarp();
    if (boxes.has(iteration)) {
      boxes.prefetch_latents();
      full.arrive_expecting(sizeof(Panel));
      boxes.load_ropes(shared.prefetched[stage.index()], full, arch::Reuse::kLikely);
    }
    __syncwarp();
  }
}

}  // namespace heedful::sm90::slim_mla
