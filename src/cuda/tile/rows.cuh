// Maps each row of a tile to its query and head (GQA packing), and each column to its key.
#pragma once

#include "core/rotary.hpp"
#include "core/work_item.hpp"
#include "cuda/tile/fragment.cuh"

namespace heedful::tile {

struct Row {
  int32_t head;
  int32_t query;      // clamped to the sequence's last query, so that addresses stay in range
  int32_t position;   // of `query`
  int32_t out_token;  // along the output's token axis
  bool live;          // whether the row has a query
  bool stored;        // whether the output has this row, if only as an empty one
};

// A warp's 16 rows of an M tile, whose layout is `packing`. Rows are recomputed where they are needed, in edge tiles
// and the epilogue, rather than held in registers through the inner tiles. Where `packing` covers a whole item,
// `m_tile` is 0.
struct WarpRows {
  const core::GqaPacking& packing;
  const core::MaskRules& rules;
  int m_tile;     // within the work item
  int first_row;  // within the M tile

  HEEDFUL_DEVICE int query_in_item(int row_of_warp) const {
    return (m_tile * packing.queries) + packing.query(first_row + row_of_warp);
  }

  HEEDFUL_DEVICE Row at(const core::WorkItem& item, int row_of_warp) const {
    const int row = first_row + row_of_warp;
    const int in_item = query_in_item(row_of_warp);
    const int live_queries = item.len_q - item.first_query;
    Row result;
    result.head = item.first_head + packing.head(row);
    result.query = max(item.first_query + min(in_item, live_queries - 1), 0);
    result.position = core::query_position(rules, result.query, item.len_q, item.len_k);
    result.stored = packing.query(row) < packing.queries && in_item < item.rows.count - item.first_query;
    result.live = result.stored && in_item < live_queries;
    result.out_token = item.rows.start + item.first_query + (result.stored ? in_item : 0);
    return result;
  }

  HEEDFUL_DEVICE Row of_lane(const core::WorkItem& item, int lane_row) const { return at(item, row_in_warp(lane_row)); }
};

HEEDFUL_DEVICE int32_t rotary_position(const core::Rotary& rotary, const core::WorkItem& item, const Row& row) {
  const core::Sequence sequence{.rows = item.rows, .len_q = item.len_q, .len_k = item.len_k, .leftpad = item.leftpad};
  return core::query_rotary_position(rotary, sequence, row.query);
}

// Returns a key's column in a tile. Keys outside the tile saturate, to 0 or kColumns.
template <int kColumns>
HEEDFUL_DEVICE int tile_column(int32_t key, const core::KeyTile& tile) {
  return static_cast<int>(core::clamp<int64_t>(int64_t{key} - tile.first_key, 0, kColumns));
}

}  // namespace heedful::tile
