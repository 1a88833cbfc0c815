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
  HEEDFUL_DEVICE core::Fault advance(const gpu::DecodeItem& item, int iteration) {
    if (iteration % arch::kWarpThreads != 0) return {};
    const core::Batching& batching = problem_.batching;
    const core::WorkItem& work = item.work;
    const int own_iteration = min(iteration + arch::lane(), item.tiles.count - 1);
    const core::KeyTile keys = work.tiles.window.at(item.tiles.first + own_iteration, kTileKeys);
    const int32_t low = max(keys.keys.begin - keys.first_key, 0);
    const int32_t high = min(keys.keys.end - keys.first_key, kTileKeys);
    latents_ = ropes_ = parameters_.latent_map.coordinates({}, 0, 0, 0);
    if (low >= high) return {};
    const core::CachePlace place = plan::locate_key(batching, work, keys.first_key, false);
    if (const core::Fault fault = core::check_page(batching, work.sequence, place.outer)) return fault;
    latents_ = parameters_.latent_map.coordinates(place, 0, low, high);
    ropes_ = parameters_.rope_map.coordinates(
        plan::reads_key_copy(problem_) ? plan::locate_key(batching, work, keys.first_key, true) : place, 0, low, high);
    tile::prefetch_pages(batching, work, keys, arch::kWarpThreads * kTileKeys);
    return {};
  }

  // Only the lane that owns the tile calls these three.
  HEEDFUL_DEVICE void load_latents(Tile& tile, arch::Barrier& full, arch::Reuse reuse) const {
    arch::tma_load(tile.address(), parameters_.latent_map.map, latent_coordinates(), full, reuse);
  }
  HEEDFUL_DEVICE void load_ropes(Panel& tile, arch::Barrier& full, arch::Reuse reuse) const {
    arch::tma_load(tile.address(), parameters_.rope_map.map, panel_coordinates<kType>(ropes_, 0), full, reuse);
  }
  HEEDFUL_DEVICE void prefetch_latents() const { arch::tma_prefetch(parameters_.latent_map.map, latent_coordinates()); }

 private:
  HEEDFUL_DEVICE arch::BoxCoordinates latent_coordinates() const {
    return {{0, latents_.row, 0, latents_.slide, latents_.wrap}};
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  RaggedCoordinates latents_{};
  RaggedCoordinates ropes_{};
};

}  // namespace heedful::sm90::slim_mla
