// The slim MLA kernel's producer warp. It loads the cache by TMA.
#pragma once

#include "cuda/sm90/slim_mla/cache_boxes.cuh"

namespace heedful::sm90::slim_mla {

template <Config kConfig>
class Producer {
 public:
  HEEDFUL_DEVICE Producer(const Parameters& parameters, Shared<kConfig>& shared)
      : call_(parameters.call), shared_(shared), boxes_(parameters, call_.problem) {}

  HEEDFUL_DEVICE void run() {
    shared_.items.each([&](core::WorkItem& item) {
      gpu::wait_for_cache(call_);
      const int tiles = arch::uniform(item.tiles.count());
#pragma unroll 1
      for (int iteration = 0; iteration < tiles; ++iteration) load(item, iteration);
    });
  }

 private:
  static constexpr int kStages = kConfig.stages();

  HEEDFUL_DEVICE void load(core::WorkItem& item, int iteration) {
    gpu::poison(call_, item, boxes_.advance(item, iteration));
    StageBarriers& barriers = shared_.barriers[stage_.index()];
    barriers.empty.wait(stage_.phase() ^ 1U);
    if (iteration >= kTilesInFlight) {
      const auto earlier = stage_.advanced((2 * kStages) - kTilesInFlight);
      shared_.barriers[earlier.index()].full.wait(earlier.phase());
    }
    __syncwarp();
    if (boxes_.lane_owns(iteration)) {
      barriers.full.arrive_expecting(sizeof(Tile<kBoxKeys>));
      boxes_.load_latents(shared_.tiles[stage_.index()], barriers.full);
      boxes_.load_ropes(panel_of(shared_.tiles[stage_.index()], kLatentPanels), barriers.full);
    }
    __syncwarp();
    stage_.advance();
  }

  const gpu::Call& call_;
  Shared<kConfig>& shared_;
  CacheBoxes<kConfig.type> boxes_;
  PipelineState<kStages> stage_;
};

}  // namespace heedful::sm90::slim_mla
