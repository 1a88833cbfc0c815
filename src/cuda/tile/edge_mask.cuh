// Hides the scores of an edge tile that the causal, window, sink and chunk rules forbid.
#pragma once

#include "cuda/tile/rows.cuh"

namespace heedful::tile {

template <bool kSinkTokens, int kColumns>
HEEDFUL_DEVICE void hide_invisible(Fragment<kColumns>& scores, const WarpRows& rows, const core::WorkItem& item,
                                   const core::KeyTile& tile) {
  const auto column_of = [&](int32_t key) { return tile_column<kColumns>(key, tile) - lane_column(); };
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const core::VisibleKeys keys = core::visible_keys(rows.rules, rows.of_lane(item, row).position, item.len_k);
    const int end = column_of(min(keys.window.end, tile.keys.end));
    scores.each_in_row(row, [&](float& score, int column) { score = column < end ? score : -core::kInfinity; });

    // Most edge tiles lie on the causal diagonal, with nothing to hide on the left.
    const int32_t first_key = max(keys.window.begin, tile.keys.begin);
    if (!__any_sync(arch::kAllLanes, first_key > tile.first_key)) continue;
    const int begin = column_of(first_key);
    const int sinks_begin = column_of(max(keys.sinks.begin, tile.keys.begin));
    const int sinks_end = column_of(keys.sinks.end);
    scores.each_in_row(row, [&](float& score, int column) {
      const bool sink = kSinkTokens && column >= sinks_begin && column < sinks_end;
      score = column >= begin || sink ? score : -core::kInfinity;
    });
  }
}

}  // namespace heedful::tile
