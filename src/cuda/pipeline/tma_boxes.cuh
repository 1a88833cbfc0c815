// Loads a tile of K or V by TMA. There is one box (one TMA instruction) for each page, or piece of a page, and each
// panel (128 bytes of every row).
#pragma once

#include "cuda/arch/tma.cuh"
#include "cuda/pipeline/ragged_tensor_map.hpp"
#include "cuda/tile/gather.cuh"

namespace heedful::inline pipeline {

template <core::DType kType>
HEEDFUL_DEVICE arch::BoxCoordinates panel_coordinates(const RaggedCoordinates& corner, int panel,
                                                      int32_t first_channel = 0) {
  constexpr int kPanelChannels = arch::kPanelRowBytes / core::element_bytes(kType);
  return {{first_channel + (panel * kPanelChannels), corner.head, corner.row, corner.slide, corner.wrap}};
}

// One warp uses this. Each lane locates a box of this tile or a later one, so that few tiles wait for the page table.
template <int kTileKeys, arch::Reuse kReuse>
class TileBoxes {
 public:
  HEEDFUL_DEVICE explicit TileBoxes(const RaggedTensorMap& map) : map_(map), boxes_(kTileKeys / map.box_tokens) {}

  // Moves on to an item's tile of `iteration`. Returns whether `look_up` must follow.
  HEEDFUL_DEVICE bool advance(int iteration) {
    first_lane_ += boxes_;
    return iteration == 0 || first_lane_ + boxes_ > arch::kWarpThreads;
  }

  // keys_of(i) gives the tile of any of the item's `iterations`. Returns the fault of a bad page that this lane has
  // looked up, whose box then reads zeros.
  template <class KeysOf>
  HEEDFUL_DEVICE core::Fault look_up(const core::Batching& batching, const core::WorkItem& item, bool in_copy,
                                     int iteration, int iterations, KeysOf keys_of) {
    first_lane_ = 0;
    head_ = arch::uniform(item.kv_head);
    own_ = map_.coordinates({}, 0, 0, 0);
    const int own_iteration = iteration + (arch::lane() / boxes_);
    const int column = arch::lane() % boxes_ * map_.box_tokens;
    const core::KeyTile keys = keys_of(min(own_iteration, iterations - 1));
    const int32_t low = max(keys.keys.begin - keys.first_key - column, 0);
    const int32_t high = min(keys.keys.end - keys.first_key - column, map_.box_tokens);
    if (low >= high) return {};
    const core::CachePlace place = plan::locate_key(batching, item, keys.first_key + column, in_copy);
    const core::Fault fault = in_copy ? core::Fault{} : core::check_page(batching, item.sequence, place.outer);
    // The next look-up then finds its part of the page table in L1.
    tile::prefetch_pages(batching, item, keys, column + (arch::kWarpThreads * map_.box_tokens));
    if (!fault) own_ = map_.coordinates(place, 0, low, high);
    return fault;
  }

  // Arrives once on `full`, expecting the tile's bytes. With a `cluster` of 2, the CTAs take alternate boxes and
  // multicast them.
  template <core::DType kType, class Tile>
  HEEDFUL_DEVICE void load(Tile& tile, arch::Barrier& full, int32_t first_channel, int cluster) const {
    __syncwarp();
    if (arch::elect_one()) full.arrive_expecting(sizeof(Tile));
    each_box<kType, Tile>(first_channel, cluster, [&](arch::BoxCoordinates source, uint32_t offset) {
      if (cluster > 1) {
        arch::tma_load_multicast(tile.address() + offset, map_.map, source, full, kReuse);
      } else {
        arch::tma_load(tile.address() + offset, map_.map, source, full, kReuse);
      }
    });
  }

  template <core::DType kType, class Tile>
  HEEDFUL_DEVICE void prefetch(int32_t first_channel, int cluster) const {
    __syncwarp();
    each_box<kType, Tile>(first_channel, cluster,
                          [&](arch::BoxCoordinates source, uint32_t) { arch::tma_prefetch(map_.map, source, kReuse); });
  }

 private:
  // One lane calls visit(coordinates, byte offset in the tile) for each of this CTA's boxes and each panel.
  template <core::DType kType, class Tile, class Visit>
  HEEDFUL_DEVICE void each_box(int32_t first_channel, int cluster, Visit visit) const {
#pragma unroll 1
    for (int box = arch::cluster_rank() & (cluster - 1); box < boxes_; box += cluster) {
      const auto of_box = [&](int32_t value) { return arch::value_of_lane(value, first_lane_ + box); };
      const RaggedCoordinates corner{head_, of_box(own_.row), of_box(own_.slide), of_box(own_.wrap)};
      if (!arch::elect_one()) continue;
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        visit(panel_coordinates<kType>(corner, panel, first_channel),
              (box * map_.box_tokens * arch::kPanelRowBytes) + (panel * Tile::kPanelBytes));
      }
    }
    __syncwarp();
  }

  const RaggedTensorMap& map_;
  const int boxes_;  // boxes per tile and panel
  int first_lane_ = 0;
  int32_t head_ = 0;
  RaggedCoordinates own_{};
};

}  // namespace heedful::inline pipeline
