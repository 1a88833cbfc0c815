// The slim MLA kernel's producer warp. It loads the cache by TMA, and makes each item after the first.
#pragma once

#include "cuda/pipeline/first_item.cuh"
#include "cuda/sm90/slim_mla/cache_boxes.cuh"

namespace heedful::sm90::slim_mla {

HEEDFUL_DEVICE void prefetch_first_pages(const gpu::DecodeCall& call, const gpu::DecodeItem& item) {
  if (item.work.sequence == gpu::DecodeItem::kNoMore || item.tiles.count == 0) return;
  const core::KeyTile keys = item.work.tiles.window.at(item.tiles.first, kTileKeys);
  tile::prefetch_pages(call.problem.batching, item.work, keys, arch::lane() * kTileKeys);
}

template <core::DType kType>
class Producer {
 public:
  HEEDFUL_DEVICE Producer(const Parameters& parameters, const gpu::DecodeCall& call, Shared& shared)
      : parameters_(parameters), call_(call), shared_(shared), boxes_(parameters, call.problem) {}

  HEEDFUL_DEVICE void run() {
    for (ItemQueue::State item_state;; shared_.items.close(item_state)) {
      gpu::DecodeItem* const item = shared_.items.open(item_state);
      if (item == nullptr) return;
      arch::pdl_wait();
      const int tiles = arch::uniform(item->tiles.count);
      for (int iteration = 0;; ++iteration) {
        // The next item is made at a time when this warp could only wait for its loads.
        if (iteration == min(kTilesInFlight, tiles)) publish(item_state.advanced(1));
        if (iteration == tiles) break;
        load(*item, iteration);
      }
    }
  }

 private:
  HEEDFUL_DEVICE void publish(ItemQueue::State item_state) {
    shared_.items.publish(item_state,
                          [&](gpu::DecodeItem& item) { shared_.make_next_item(call_, parameters_.key_grid, item); });
    const gpu::DecodeItem& next = shared_.items.items[item_state.index()];
    if (arch::uniform(next.work.sequence) != gpu::DecodeItem::kNoMore) prefetch_query(call_, next.work, arch::lane());
    prefetch_first_pages(call_, next);
  }

  HEEDFUL_DEVICE void load(gpu::DecodeItem& item, int iteration) {
    gpu::poison(call_, item, boxes_.advance(item, iteration));
    StageBarriers& barriers = shared_.barriers[stage_.index()];
    barriers.empty.wait(stage_.phase() ^ 1U);
    if (iteration >= kTilesInFlight) {
      const auto earlier = stage_.advanced((2 * kStages) - kTilesInFlight);
      shared_.barriers[earlier.index()].full.wait(earlier.phase());
    }
    __syncwarp();
    if (boxes_.lane_owns(iteration)) {
      barriers.full.arrive_expecting(kTileBytes);
      boxes_.load_latents(shared_.tiles[stage_.index()], barriers.full, arch::Reuse::kNever);
      boxes_.load_ropes(panel_of(shared_.tiles[stage_.index()], kLatentPanels), barriers.full, arch::Reuse::kNever);
    }
    __syncwarp();
    stage_.advance();
  }

  const Parameters& parameters_;
  const gpu::DecodeCall& call_;
  Shared& shared_;
  CacheBoxes<kType> boxes_;
  PipelineState<kStages> stage_;
};

}  // namespace heedful::sm90::slim_mla
