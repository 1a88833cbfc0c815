// The TMA loads of an item's tiles: one box for a tile's latents, and one for its ropes. With a box for each panel, one
// warp could hardly keep up with memory.
#pragma once

#include "cuda/pipeline/tma_boxes.cuh"
#include "cuda/sm90/slim_mla/shared.cuh"

namespace heedful::sm90::slim_mla {

// A whole warp uses this. Each lane looks up one of 32 consecutive tiles, and issues that tile's loads.
template <core::DType kType>
class CacheBoxes {
 public:
  HEEDFUL_DEVICE CacheBoxes(const Parameters& parameters, const core::Problem& problem)
      : parameters_(parameters), problem_(problem) {}

  static HEEDFUL_DEVICE bool lane_owns(int iteration) { return arch::lane() == (iteration & (arch::kWarpThreads - 1)); }

  // Moves on to the item's tile `iteration`. If the lane finds a bad page, it returns the fault, and its boxes read
  // zeros.
  HEEDFUL_DEVICE core::Fault advance(const core::WorkItem& item, int iteration) {
    if (iteration % arch::kWarpThreads != 0) return {};
    const core::Batching& batching = problem_.batching;
    const int own_iteration = min(iteration + arch::lane(), item.tiles.count() - 1);
    const core::KeyTile keys = item.tiles.window.at(own_iteration, kBoxKeys);
    const int32_t low = max(keys.keys.begin - keys.first_key, 0);
    const int32_t high = min(keys.keys.end - keys.first_key, kBoxKeys);
    latents_ = ropes_ = parameters_.latent_map.coordinates({}, 0, 0, 0);
    if (low >= high) return {};
    const core::CachePlace place = plan::locate_key(batching, item, keys.first_key, false);
    if (const core::Fault fault = core::check_page(batching, item.sequence, place.outer)) return fault;
    latents_ = parameters_.latent_map.coordinates(place, 0, low, high);
    ropes_ = parameters_.rope_map.coordinates(
        plan::reads_key_copy(problem_) ? plan::locate_key(batching, item, keys.first_key, true) : place, 0, low, high);
    tile::prefetch_pages(batching, item, keys, arch::kWarpThreads * kBoxKeys);
    return {};
  }

  // Only the lane that owns the tile calls these two.
  HEEDFUL_DEVICE void load_latents(Tile<kBoxKeys>& tile, arch::Barrier& full) const {
    arch::tma_load(tile.address(), parameters_.latent_map.map, {{0, latents_.row, 0, latents_.slide, latents_.wrap}},
                   full, arch::Reuse::kNever);
  }
  HEEDFUL_DEVICE void load_ropes(Panel<kBoxKeys>& tile, arch::Barrier& full) const {
    arch::tma_load(tile.address(), parameters_.rope_map.map, panel_coordinates<kType>(ropes_, 0), full,
                   arch::Reuse::kNever);
  }

 private:
  const Parameters& parameters_;
  const core::Problem& problem_;
  RaggedCoordinates latents_{};
  RaggedCoordinates ropes_{};
};

}  // namespace heedful::sm90::slim_mla
