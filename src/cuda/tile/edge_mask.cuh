// Masks an edge tile: the scores that the causal, window, sink and chunk rules forbid become -inf.
//
// A lane has one bit for each of its elements of a row; the hardware turns bits into predicates eight at a time.
#pragma once

#include "cuda/tile/rows.cuh"

namespace heedful::tile {

// Returns a bit for each of this lane's elements of a row that lies left of `column`.
HEEDFUL_DEVICE uint32_t elements_before(int column) {
  const int own = max(column - lane_column(), 0);
  return __funnelshift_lc(~0U, 0, (own / 8 * 2) + min(own % 8, 2));
}

HEEDFUL_DEVICE uint32_t elements_between(int begin, int end) { return elements_before(end) & ~elements_before(begin); }

// Returns the bits of this lane's eight elements among 32 columns, given a bit for each column.
HEEDFUL_DEVICE uint32_t elements_among(uint32_t columns) {
  return (((columns >> lane_column()) & 0x03030303U) * 0x01041040U) >> 24U;  // The product gathers the pairs in a byte.
}

template <int kColumns>
HEEDFUL_DEVICE void keep_elements(Fragment<kColumns>& scores, int row, uint32_t kept) {
  static_assert(Fragment<kColumns>::kPerRow <= 32);
#pragma unroll
  for (int index = 0; index < Fragment<kColumns>::kPerRow; ++index) {
    scores.at(row, index) = (kept & (1U << index)) != 0 ? scores.at(row, index) : -core::kInfinity;
  }
}

// The bits of each of this lane's rows.
struct Elements {
  uint32_t of_row[kLaneRows] = {~0U, ~0U};
};

template <int kColumns>
HEEDFUL_DEVICE void keep_elements(Fragment<kColumns>& scores, const Elements& kept) {
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) keep_elements(scores, row, kept.of_row[row]);
}

// Hides the same columns in all rows, in a time that follows their number.
template <int kColumns>
HEEDFUL_DEVICE void hide_columns_from(Fragment<kColumns>& scores, int first) {
  constexpr int kStep = 16;
#pragma unroll
  for (int end = kColumns; end > 0; end -= kStep) {
    if (first >= end) return;
#pragma unroll
    for (int index = (end - kStep) / kQuadLanes; index < end / kQuadLanes; ++index) {
      if (scores.column(index) >= first - lane_column()) scores.at(0, index) = scores.at(1, index) = -core::kInfinity;
    }
  }
}

template <int kColumns>
HEEDFUL_DEVICE void hide_invisible(Fragment<kColumns>& scores, const WarpRows& rows, const core::WorkItem& item,
                                   const core::KeyTile& tile, const Elements& allowed = {}) {
  const auto elements_of = [&](core::KeyRange keys) {
    return elements_between(tile_column<kColumns>(keys.begin, tile), tile_column<kColumns>(keys.end, tile));
  };
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const core::VisibleKeys keys = core::visible_keys(rows.rules, rows.of_lane(item, row).position, item.len_k);
    keep_elements(scores, row,
                  (elements_of(keys.window) | elements_of(keys.sinks)) & elements_of(tile.keys) & allowed.of_row[row]);
  }
}

// Returns the tile's column for one end of a core::sliding_window. It is clamped loosely enough that adding a slide,
// the distance to a later query, gives that query's column.
template <int kColumns>
HEEDFUL_DEVICE int sliding_column(int32_t key, const core::KeyTile& tile) {
  return min(max(key, tile.first_key - core::kMaxSlide) - tile.first_key, kColumns);
}

// Does what hide_invisible does in a fraction of the instructions, where there are no sink tokens or chunks.
// `first_window` is the core::sliding_window of the item's first query.
template <int kColumns>
HEEDFUL_DEVICE void hide_outside_window(Fragment<kColumns>& scores, const WarpRows& rows, core::KeyRange first_window,
                                        const core::KeyTile& tile) {
  const auto column_of = [&](int32_t key) { return sliding_column<kColumns>(key, tile); };
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const int slide = rows.query_in_item(row_in_warp(row));
    keep_elements(scores, row,
                  elements_between(max(column_of(first_window.begin) + slide, column_of(tile.keys.begin)),
                                   min(column_of(first_window.end) + slide, column_of(tile.keys.end))));
  }
}

}  // namespace heedful::tile
