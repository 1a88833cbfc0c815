// Segments: the runs of keys that one accumulator may sum.
//
// Tensor cores truncate as they add, so a sum of values with a mean shrinks: on an H100 by 1.5e-4 over 2^15 keys, and
// by 5e-3 over 2^20. Beside one large score, the other keys' probabilities also underflow FP16. So every kernel starts
// a fresh softmax for each segment, and adds the segments up in ordinary FP32 (tile/segment_totals.cuh).
#pragma once

#include <cstdint>

#include "core/work_item.hpp"

namespace heedful::plan {

inline constexpr int32_t kSegmentKeys = 1 << 15;

// Pages and sink tokens can each add a tile to those planned.
HEEDFUL_RULE bool has_one_segment(int32_t tiles, int32_t tile_keys) { return tiles <= (kSegmentKeys / tile_keys) - 3; }

// An item's place among the segments, in a kernel that takes each segment as an item of its own.
struct Segment {
  int32_t index = 0;
  bool is_last = true;

  HEEDFUL_RULE bool is_only() const { return index == 0 && is_last; }
};

// Restricts an item to one of its segments.
HEEDFUL_RULE Segment keep_segment(core::WorkItem& item, int32_t index, int32_t tile_keys) {
  const int32_t max_tiles = core::ceil_div(kSegmentKeys, tile_keys);
  if (item.tiles.count() <= max_tiles) return {};
  const int32_t left = item.tiles.count() - (index * max_tiles);
  core::keep_tiles(item, {index * max_tiles, core::min(left, max_tiles)}, tile_keys);
  return {index, left <= max_tiles};
}

}  // namespace heedful::plan
