// The scout warp, which has L2 fetch the first item as it was guessed (pipeline/first_item.cuh).
#pragma once

#include "cuda/pipeline/first_item.cuh"
#include "cuda/sm90/slim_mla/cache_boxes.cuh"

namespace heedful::sm90::slim_mla {

HEEDFUL_DEVICE void meet_over_guess() { arch::barrier_sync_from_anywhere(kGuessBarrier, 2 * arch::kWarpThreads); }

// For one other warp.
HEEDFUL_DEVICE void send_scout(Shared& shared, const gpu::DecodeItem& guess) {
  if (arch::lane() == 0) shared.guess = guess;
  __syncwarp();
  meet_over_guess();
}

// It loads each tile's ropes, only to learn when the tile has arrived. Prefetches with no such brake would fill the
// queues to L2, and hold up the merge of the kernel before and this block's queries.
template <core::DType kType>
HEEDFUL_DEVICE void scout(const Parameters& parameters, const gpu::DecodeCall& call, Shared& shared) {
  meet_over_guess();
  const gpu::DecodeItem& item = shared.guess;
  if (arch::uniform(item.work.sequence) == gpu::DecodeItem::kNoMore) return;
  prefetch_query(call, item.work, arch::lane());
  const int tiles = min(arch::uniform(item.tiles.count), call.guess_bytes / kTileBytes);
  CacheBoxes<kType> boxes(parameters, call.problem);
  RingCursor<kTilesInFlight> stage;
#pragma unroll 1
  for (int turn = 0; turn < tiles + kTilesInFlight; ++turn, stage.advance()) {
    arch::Barrier& loaded = shared.scouted_loaded[stage.slot()];
    loaded.wait(stage.parity() ^ 1U);
    if (turn >= tiles) continue;  // the block must outlive its loads
    boxes.advance(item, turn);
    __syncwarp();
    if (boxes.has(turn)) {
      boxes.prefetch_latents();
      loaded.arrive_expecting(sizeof(Panel));
      boxes.load_ropes(shared.scouted[stage.slot()], loaded, arch::Reuse::kLikely);
    }
    __syncwarp();
  }
}

}  // namespace heedful::sm90::slim_mla
