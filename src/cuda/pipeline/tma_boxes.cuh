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
//
// TMA takes an instruction every 25 cycles, but a box's way from its lane to that instruction is several times longer.
// So kAtOnce boxes that are not clipped go that way together.
template <int kTileKeys, arch::Reuse kReuse, int kAtOnce = 1>
class TileBoxes {
 public:
  HEEDFUL_DEVICE explicit TileBoxes(const RaggedTensorMap& map) : TileBoxes(map, map.map, arch::kChunksPerPanelRow) {}
  HEEDFUL_DEVICE TileBoxes(const RaggedTensorMap& map, const gpu::TensorMap& last_map, int last_chunks)
      : map_(map), last_map_(last_map), last_chunks_(last_chunks), boxes_(kTileKeys / map.box_tokens) {}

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
    const auto keys_before = static_cast<uint32_t>(arch::lane() * map_.box_tokens);
    const auto own_iteration = iteration + static_cast<int>(keys_before / kTileKeys);
    const auto column = static_cast<int>(keys_before % kTileKeys);
    const core::KeyTile keys = keys_of(min(own_iteration, iterations - 1));
    const int32_t low = max(keys.keys.begin - keys.first_key - column, 0);
    const int32_t high = min(keys.keys.end - keys.first_key - column, map_.box_tokens);
    core::Fault fault;
    if (low < high) {
      const core::CachePlace place = plan::locate_key(batching, item, keys.first_key + column, in_copy);
      if (!in_copy) fault = core::check_page(batching, item.sequence, place.outer);
      // The next look-up then finds its part of the page table in L1.
      tile::prefetch_pages(batching, item, keys, column + (arch::kWarpThreads * map_.box_tokens));
      if (!fault) own_ = map_.coordinates(place, 0, low, high);
    }
    __syncwarp();  // Without this, ptxas takes the caller's loop for divergent, and gives it no uniform registers.
    if (kAtOnce > 1) unclipped_ = __ballot_sync(arch::kAllLanes, (own_.row | own_.wrap) == 0);
    return fault;
  }

  // Arrives once on `full`, expecting the tile's bytes. With a `cluster` of 2, each CTA multicasts half of the boxes.
  template <core::DType kType, class Tile>
  HEEDFUL_DEVICE void load(Tile& tile, arch::Barrier& full, int32_t first_channel, int cluster) const {
    __syncwarp();
    if (cluster > 1) {
      each_box<kType, Tile>(first_channel, 2,
                            [&](const gpu::TensorMap& map, arch::BoxCoordinates source, uint32_t offset) {
                              arch::tma_load_multicast(tile.address() + offset, map, source, full, kReuse);
                            });
    } else {
      each_box<kType, Tile>(first_channel, 1,
                            [&](const gpu::TensorMap& map, arch::BoxCoordinates source, uint32_t offset) {
                              arch::tma_load(tile.address() + offset, map, source, full, kReuse);
                            });
    }
    const int spared_chunks = kTileKeys * (arch::kChunksPerPanelRow - last_chunks_);
    if (arch::elect_one()) full.arrive_expecting(sizeof(Tile) - (spared_chunks * arch::kChunkBytes));
  }

  template <core::DType kType, class Tile>
  HEEDFUL_DEVICE void prefetch(int32_t first_channel, int cluster) const {
    __syncwarp();
    each_box<kType, Tile>(first_channel, cluster,
                          [&](const gpu::TensorMap& map, arch::BoxCoordinates source, uint32_t) {
                            arch::tma_prefetch(map, source, kReuse);
                          });
  }

 private:
  // One lane calls visit(map, coordinates, byte offset in the tile) for each of this CTA's boxes and each panel.
  template <core::DType kType, class Tile, class Visit>
  HEEDFUL_DEVICE void each_box(int32_t first_channel, int cluster, Visit visit) const {
    const auto visit_panels = [&](int box, const RaggedCoordinates& corner) {
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        visit(panel + 1 < Tile::kPanels ? map_.map : last_map_, panel_coordinates<kType>(corner, panel, first_channel),
              (box * map_.box_tokens * arch::kPanelRowBytes) + (panel * Tile::kPanelBytes));
      }
    };
    const int middle = cluster > 1 ? boxes_ / 2 : 0;
    const bool has_first_half = cluster > 1 && arch::cluster_rank() != 0;
    const int end = has_first_half ? middle : boxes_;
    int box = has_first_half ? 0 : middle;
    if constexpr (kAtOnce > 1) {
      constexpr uint32_t kAll = (1U << kAtOnce) - 1;
#pragma unroll 1
      for (; box + kAtOnce <= end && ((unclipped_ >> (first_lane_ + box)) & kAll) == kAll; box += kAtOnce) {
        int32_t slides[kAtOnce];
#pragma unroll
        for (int own = 0; own < kAtOnce; ++own) slides[own] = arch::value_of_lane(own_.slide, first_lane_ + box + own);
        if (!arch::elect_one()) continue;
#pragma unroll
        for (int own = 0; own < kAtOnce; ++own) visit_panels(box + own, {head_, 0, slides[own], 0});
      }
    }
#pragma unroll 1
    for (; box < end; ++box) {
      const auto of_box = [&](int32_t value) { return arch::value_of_lane(value, first_lane_ + box); };
      const RaggedCoordinates corner{head_, of_box(own_.row), of_box(own_.slide), of_box(own_.wrap)};
      if (arch::elect_one()) visit_panels(box, corner);
    }
    __syncwarp();
  }

  const RaggedTensorMap& map_;
  const gpu::TensorMap& last_map_;
  const int last_chunks_;
  const int boxes_;  // boxes per tile and panel
  int first_lane_ = 0;
  int32_t head_ = 0;
  uint32_t unclipped_ = 0;  // a bit for each lane
  RaggedCoordinates own_{};
};

}  // namespace heedful::inline pipeline
