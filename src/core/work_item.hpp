// An item is what a CTA or cluster works on at a time: one block of queries (FlashAttention's m_block) of one head
// group, against a run of key tiles. A head group is the heads whose rows share an item by GQA packing.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/sequence.hpp"
#include "core/visibility.hpp"

namespace heedful::core {

struct KeyTile {
  int32_t first_key;  // the key in column 0; may lie before `keys`
  KeyRange keys;      // columns outside this range hold zeros and must be masked

  // The arithmetic is unsigned, since the key after the last of 2^31 - 1 would overflow.
  HEEDFUL_RULE bool holds(int32_t column) const {
    return static_cast<uint32_t>(first_key - keys.begin) + column < static_cast<uint32_t>(keys.size());
  }
};

struct TileRange {
  int32_t first;
  int32_t count;

  HEEDFUL_RULE bool contains(int32_t tile) const {
    return static_cast<uint32_t>(tile - first) < static_cast<uint32_t>(count);
  }
};

// One interval of keys, divided into tiles.
struct TiledRange {
  KeyRange keys;
  int32_t origin = 0;  // the key in column 0 of tile 0
  int32_t tiles = 0;

  HEEDFUL_RULE KeyTile at(int32_t tile, int32_t tile_keys) const { return {origin + (tile * tile_keys), keys}; }

  // The keys that lie in its tiles.
  HEEDFUL_RULE KeyRange held(int32_t tile_keys) const {
    const int64_t end = origin + (int64_t{tiles} * tile_keys);
    return overlap(keys, {origin, static_cast<int32_t>(min<int64_t>(end, keys.end))});
  }

  // The tiles that lie wholly inside `range`, where tile 0 has the number `first`.
  HEEDFUL_RULE TileRange within(KeyRange range, int32_t first, int32_t tile_keys) const {
    const int32_t leading_edge = ceil_div(range.begin - origin, tile_keys);
    return {first + leading_edge, max(((range.end - origin) / tile_keys) - leading_edge, 0)};
  }
};

// A TMA box of `box_keys` slots must not cross a page, so tiles start at multiples of `box_keys`. Keys that lie inside
// one box start at their own first key instead, so that no box has to be clipped at both ends.
HEEDFUL_RULE TiledRange tile_range_of(KeyRange keys, int32_t leftpad, int32_t box_keys, int32_t tile_keys) {
  const int32_t first_slot = leftpad + keys.begin;
  const int32_t lead = first_slot == 0 ? 0 : first_slot % box_keys;  // A GPU is slow to divide.
  const int32_t origin = keys.size() <= box_keys - lead ? keys.begin : keys.begin - lead;
  return {keys, origin, ceil_div(keys.end - origin, tile_keys)};
}

// The sink tokens' tiles, then the window's. The keys between them are skipped.
struct KeyTiles {
  TiledRange sinks;
  TiledRange window;

  HEEDFUL_RULE int32_t count() const { return sinks.tiles + window.tiles; }

  HEEDFUL_RULE KeyTile at(int32_t tile, int32_t tile_keys) const {
    return tile < sinks.tiles ? sinks.at(tile, tile_keys) : window.at(tile - sinks.tiles, tile_keys);
  }
};

struct WorkItem {
  int32_t sequence;  // `batch` for the rows past the last varlen sequence
  int32_t first_query;
  int32_t first_head;
  int32_t kv_head;
  int32_t first_channel;  // of V and the output, for a head too wide for one item
  TokenSpan rows;
  TokenSpan slots;
  int32_t len_q;
  int32_t len_k;  // 0 if none of the item's queries is live
  int32_t leftpad;
  int32_t poisoned;  // nonzero if its index data is bad: the output is then NaN
  KeyTiles tiles;
  TileRange inner;        // tiles in which the MaskRules hide no key from any query
  KeyRange first_window;  // see first_window_of
  int32_t partial_token;  // where a split leaves its rows in the workspace; negative if the item has all their keys

  HEEDFUL_RULE bool is_split() const { return partial_token >= 0; }
};

HEEDFUL_RULE void assign_sequence(WorkItem& item, const Sequence& sequence) {
  item.rows = sequence.rows;
  item.slots = sequence.slots;
  item.len_q = sequence.len_q;
  item.len_k = sequence.len_k;
  item.leftpad = sequence.leftpad;
  item.poisoned = sequence.fault ? 1 : 0;
}

// The window of the item's first query. Each later query's window lies one key further on.
HEEDFUL_RULE KeyRange first_window_of(const WorkItem& item, const MaskRules& rules) {
  return sliding_window(rules, query_position(rules, item.first_query, item.len_q, item.len_k), item.len_k);
}

// The keys that some query of a block sees, and those that all of its queries see.
struct BlockKeys {
  VisibleKeys reachable;
  KeyRange common;
};

// A block has at least one query.
HEEDFUL_RULE BlockKeys block_keys(const MaskRules& rules, int32_t first_query, int32_t queries, int32_t len_q,
                                  int32_t len_k) {
  const int32_t first = query_position(rules, first_query, len_q, len_k);
  const int32_t last = first + (queries - 1);
  return {reachable_keys(rules, first, last, len_k), common_keys(rules, first, last, len_k)};
}

// An item with no keys gets one fully masked tile, so that a kernel's pipeline needs no special case for it.
HEEDFUL_RULE void assign_keys(WorkItem& item, const BlockKeys& keys, int32_t box_keys, int32_t tile_keys) {
  const KeyRange sinks = keys.reachable.sinks;
  item.tiles.sinks = sinks.size() == 0 ? TiledRange{} : tile_range_of(sinks, item.leftpad, box_keys, tile_keys);
  item.tiles.window = tile_range_of(keys.reachable.window, item.leftpad, box_keys, tile_keys);
  if (item.tiles.count() == 0) item.tiles.window.tiles = 1;
  item.inner = item.tiles.window.within(keys.common, item.tiles.sinks.tiles, tile_keys);
}

// Restricts an item to some of its tiles, which then count from 0.
HEEDFUL_RULE void keep_tiles(WorkItem& item, TileRange kept, int32_t tile_keys) {
  TiledRange& sinks = item.tiles.sinks;
  TiledRange& window = item.tiles.window;
  const int32_t skipped_sinks = min(kept.first, sinks.tiles);
  sinks.tiles = min(sinks.tiles - skipped_sinks, kept.count);
  if (sinks.tiles != 0) sinks.origin += skipped_sinks * tile_keys;
  window.origin += (kept.first - skipped_sinks) * tile_keys;
  window.tiles = kept.count - sinks.tiles;
  item.inner.first -= kept.first;
}

// Returns the share of `tiles` that `part` is of `whole`. FP32 is exact enough for a share, and the two parts at a
// boundary round it alike.
HEEDFUL_RULE TileRange same_share(TileRange part, int32_t whole, int32_t tiles) {
  const float ratio = static_cast<float>(tiles) / static_cast<float>(max(whole, 1));
  const auto scaled = [&](int32_t tile) {
    return tile >= whole ? tiles : min(static_cast<int32_t>(rintf(static_cast<float>(tile) * ratio)), tiles);
  };
  return {scaled(part.first), scaled(part.first + part.count) - scaled(part.first)};
}

// Gives one fully masked tile to an item that has no tiles to read.
HEEDFUL_RULE void give_hidden_tile(WorkItem& item) {
  item.tiles = {};
  item.tiles.window.tiles = 1;
  item.inner = {};
}

// Restricts an item with no sink tokens to some of the keys that it holds. Its tiles do not move.
HEEDFUL_RULE void narrow_window(WorkItem& item, KeyRange keys, int32_t tile_keys) {
  if (keys.size() == 0) return give_hidden_tile(item);
  TiledRange& window = item.tiles.window;
  window.keys = keys;
  const TileRange whole = window.within(keys, 0, tile_keys);
  const int32_t first_inner = max(whole.first, item.inner.first);
  const int32_t inner_end = min(whole.first + whole.count, item.inner.first + item.inner.count);
  item.inner = {first_inner, max(inner_end - first_inner, 0)};
  const int32_t first = (keys.begin - window.origin) / tile_keys;
  keep_tiles(item, {first, ceil_div(keys.end - window.origin, tile_keys) - first}, tile_keys);
}

// GQA packing lays (query, head) pairs into a tile's rows: row = query x heads + head, for `heads` heads of a KV head.
struct GqaPacking {
  int32_t heads = 1;
  int32_t queries = 0;      // whole queries that fit; any rows after them are unused
  uint32_t reciprocal = 0;  // 2^16 / heads, rounded up: exact for rows below 256

  static constexpr GqaPacking of(int32_t heads, int32_t rows) {
    return {heads, rows / heads, static_cast<uint32_t>(ceil_div(1 << 16, heads))};
  }
  HEEDFUL_RULE int32_t query(int32_t row) const {
    return static_cast<int32_t>((static_cast<uint32_t>(row) * reciprocal) >> 16U);
  }
  HEEDFUL_RULE int32_t head(int32_t row) const { return row - (query(row) * heads); }
};

}  // namespace heedful::core
