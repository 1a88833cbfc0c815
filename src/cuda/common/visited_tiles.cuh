// Restricts an item to the tiles that its key ranges and its block mask show, and masks those that they show in part.
//
// Under a block mask an item's tiles count along its *listed keys*: the squares of its row, laid end to end. Splits,
// segments and inner tiles then work as for dense keys, and `place` turns a tile back into real keys. All of an item's
// rows must lie in one row of squares.
#pragma once

#include <bit>

#include "core/sparsity.hpp"
#include "cuda/common/items.cuh"
#include "cuda/sparse/call.hpp"
#include "cuda/tile/edge_mask.cuh"

namespace heedful::gpu {

// An item's row of squares, in as few bytes as Hopper's prefill kernel has left. It is empty without a block mask.
struct ItemSquares {
  const int32_t* indices;
  const int32_t* patterns;
  int32_t count;

  static HEEDFUL_DEVICE ItemSquares of(const core::WorkItem& item, const core::BlockMask& mask) {
    if (!mask) return {};
    const core::BlockRow row = mask.row(item.sequence, item.first_head, item.first_query);
    return {row.indices.data, row.patterns.data, row.count};
  }
};

struct Square {
  int32_t column = plan::kNone;
  int32_t pattern = core::BlockRow::kFull;
};

// A prefill kernel's item, with what its sparse instances need.
template <class Item>
struct WithSquares : Item {
  ItemSquares squares;
};

template <class Item, bool kSparse>
using ItemOf = std::conditional_t<kSparse, WithSquares<Item>, Item>;

class VisitedTiles {
 public:
  // Only a sparse instance may call these two, since they take its parameters for a sparse::WithSparsity.
  template <class Parameters, class Item>
  static HEEDFUL_DEVICE VisitedTiles of(const Parameters& parameters, const WithSquares<Item>& item) {
    return {static_cast<const sparse::WithSparsity<Parameters>&>(parameters).sparsity, item.squares};
  }

  // A whole warp calls this, after one of its lanes has made the item.
  template <int kTileKeys, class Parameters, class Item>
  static HEEDFUL_DEVICE void narrow_item(const Parameters& parameters, WithSquares<Item>& item) {
    const core::Sparsity& sparsity = static_cast<const sparse::WithSparsity<Parameters>&>(parameters).sparsity;
    __syncwarp();
    if (arch::lane() == 0) item.squares = ItemSquares::of(item.work, sparsity.block_mask);
    __syncwarp();
    VisitedTiles(sparsity, item.squares)
        .narrow<kTileKeys>(item.work, parameters.call, parameters.call.tasks.tiling.block_queries);
  }

  HEEDFUL_DEVICE VisitedTiles(const core::Sparsity& sparsity, const ItemSquares& squares)
      : ranges_(sparsity.ranges),
        mask_(sparsity.block_mask),
        row_{{squares.indices, mask_.indices.entry_stride},
             {squares.patterns, mask_.pattern_indices.entry_stride},
             squares.count},
        log_block_(mask_.block_size == 64 ? 6 : 7) {}

  // A whole warp calls this, on an item in shared memory that may have up to `queries`.
  template <int kTileKeys>
  HEEDFUL_DEVICE void narrow(core::WorkItem& item, const Call& call, int32_t queries) const {
    if (mask_) poison(call, item, check_row(item.sequence));
    queries = min(queries, item.len_q - item.first_query);
    const auto [any, all] = ranges_of(item, queries);
    core::KeyTiles tiles{};
    core::TileRange inner{};
    if (item.poisoned == 0) {
      tiles = {visit<kTileKeys>(item.tiles.sinks, any), visit<kTileKeys>(item.tiles.window, any)};
      const core::KeyRange common =
          core::block_keys(call.problem.rules, item.first_query, queries, item.len_q, item.len_k).common;
      const core::KeyRange seen_by_all = listed(overlap(overlap(common, all), tiles.window.keys));
      const core::KeyRange plain = without_patterns(overlap(seen_by_all, span_of<kTileKeys>(tiles.window)));
      if (plain.size() != 0) inner = tiles.window.within(plain, tiles.sinks.tiles, kTileKeys);
    }
    __syncwarp();
    if (arch::lane() == 0) {
      item.tiles = tiles;
      item.inner = inner;
      if (tiles.count() == 0) core::give_hidden_tile(item);
    }
    __syncwarp();
  }

  // A whole warp calls this, to learn where the listed ones of `keys` lie. A key's place is the number of listed keys
  // before it.
  HEEDFUL_DEVICE core::KeyRange listed(core::KeyRange keys) const {
    if (!row_.indices || keys.size() == 0) return keys;
    core::KeyRange before;
#pragma unroll 2
    for (int32_t entry = arch::lane(); entry < row_.count; entry += arch::kWarpThreads) {
      const int32_t first_key = row_.indices[entry] << log_block_;
      before.begin += core::clamp(keys.begin - first_key, 0, 1 << log_block_);
      before.end += core::clamp(keys.end - first_key, 0, 1 << log_block_);
    }
    return {arch::warp_sum(before.begin), arch::warp_sum(before.end)};
  }

  // Returns the square that a tile, or a part of one, lies within.
  HEEDFUL_DEVICE Square square_of(const core::KeyTile& tile) const {
    const int32_t entry = tile.first_key >> log_block_;
    if (!row_.indices || tile.keys.size() == 0 || entry >= row_.count) return {};
    return {row_.indices[entry], row_.pattern(entry)};
  }

  // Returns the real keys of such a tile.
  HEEDFUL_DEVICE core::KeyTile place(const core::KeyTile& tile, Square square) const {
    if (!row_.indices) return tile;
    if (square.column == plan::kNone) return {};
    return {tile.first_key + ((square.column - (tile.first_key >> log_block_)) << log_block_), tile.keys};
  }
  HEEDFUL_DEVICE core::KeyTile place(const core::KeyTile& tile) const { return place(tile, square_of(tile)); }

  // Returns what the ranges show to one of this lane's rows. With `kUnderWindow`, the rules' sliding window and the
  // item's own keys narrow that. The result may end before it begins.
  template <bool kUnderWindow>
  HEEDFUL_DEVICE core::KeyRange row_keys(const tile::WarpRows& rows, const core::WorkItem& item, int row) const {
    const int slide = rows.query_in_item(tile::row_in_warp(row));
    core::KeyRange keys{0, item.len_k};
    if (kUnderWindow) {
      const core::KeyRange loaded = item.tiles.window.keys;
      const auto slid = [&](int32_t key) { return min(key, loaded.end - slide) + slide; };
      keys = {max(slid(item.first_window.begin), loaded.begin), slid(item.first_window.end)};
    }
    const core::CachePlace token = core::query_token(item.rows, query_of(rows, item, row));
    if (ranges_.first_key) keys.begin = max(keys.begin, ranges_.first_key.at(token.outer, token.token));
    if (ranges_.last_key) keys.end = min(keys.end - 1, ranges_.last_key.at(token.outer, token.token)) + 1;
    return keys;
  }

  // Returns the elements of a tile, which is not yet placed, that keys_of(row) and its square's pattern show.
  template <int kColumns, class RowKeys>
  HEEDFUL_DEVICE tile::Elements visible(RowKeys keys_of, const tile::WarpRows& rows, const core::WorkItem& item,
                                        const core::KeyTile& tile) const {
    const Square square = square_of(tile);
    const core::KeyTile placed = place(tile, square);
    const int32_t pattern = arch::uniform(pattern_of(square));  // This frees a register that Blackwell needs.
    const auto column_of = [&](int32_t key) {
      const auto distance = static_cast<uint32_t>(max(key, placed.first_key)) - static_cast<uint32_t>(placed.first_key);
      return static_cast<int>(min(distance, uint32_t{kColumns}));
    };
    tile::Elements elements;
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      const core::KeyRange own = keys_of(row);
      elements.of_row[row] = tile::elements_between(column_of(own.begin), column_of(own.end));
    }
    if (pattern != core::BlockRow::kFull) {
#pragma unroll
      for (int row = 0; row < tile::kLaneRows; ++row)
        elements.of_row[row] &= pattern_elements<kColumns>(pattern, query_of(rows, item, row), placed);
    }
    return elements;
  }

  // Masks such a tile by the rules, the ranges and the pattern.
  template <bool kGeneral, int kColumns>
  HEEDFUL_DEVICE void hide(tile::Fragment<kColumns>& scores, const tile::WarpRows& rows, const core::WorkItem& item,
                           const core::KeyTile& tile) const {
    const tile::Elements shown =
        visible<kColumns>([&](int row) { return row_keys<!kGeneral>(rows, item, row); }, rows, item, tile);
    kGeneral ? tile::hide_invisible(scores, rows, item, place(tile), shown) : tile::keep_elements(scores, shown);
  }

  // A whole warp calls this some time before `hide`, which then finds the pattern in L1.
  HEEDFUL_DEVICE void prefetch_pattern(Square square) const {
    constexpr int kLineRows = 8;
    const int32_t pattern = pattern_of(square);
    if (pattern != core::BlockRow::kFull) arch::prefetch_line(mask_.pattern_row(pattern, arch::lane() * kLineRows));
  }

  // The call's bias throughout a square, or NaN if it must be read.
  HEEDFUL_DEVICE float uniform_bias(Square square) const {
    return mask_.marks_bias ? __int_as_float(square.pattern) : core::kNaN;
  }

 private:
  HEEDFUL_DEVICE int32_t pattern_of(Square square) const {
    return mask_.marks_bias ? core::BlockRow::kFull : square.pattern;
  }

  struct Ranges {
    core::KeyRange any;  // No query sees a key outside.
    core::KeyRange all;  // Every query sees these.
  };

  HEEDFUL_DEVICE Ranges ranges_of(const core::WorkItem& item, int32_t queries) const {
    const int32_t len_k = item.len_k;
    if (!ranges_) return {{0, len_k}, {0, len_k}};
    Ranges own{{len_k, 0}, {0, len_k}};
#pragma unroll 2
    for (int32_t query = arch::lane(); query < queries; query += arch::kWarpThreads) {
      const core::KeyRange range = ranges_.at(core::query_token(item.rows, item.first_query + query), len_k);
      if (range.size() != 0) own.any = {min(own.any.begin, range.begin), max(own.any.end, range.end)};
      own.all = {max(own.all.begin, range.begin), min(own.all.end, range.end)};
    }
    return {{-arch::warp_max(-own.any.begin), arch::warp_max(own.any.end)},
            {arch::warp_max(own.all.begin), -arch::warp_max(-own.all.end)}};
  }

  HEEDFUL_DEVICE core::Fault check_row(int32_t sequence) const {
    core::Fault fault = mask_.check_count(sequence, row_);
#pragma unroll 1
    for (int32_t entry = arch::lane(); entry < row_.count && !fault; entry += arch::kWarpThreads) {
      fault = mask_.check_entry(sequence, row_, entry);
    }
    return fault;
  }

  template <int kTileKeys>
  static HEEDFUL_DEVICE core::KeyRange span_of(const core::TiledRange& range) {
    const int64_t end = range.origin + (int64_t{range.tiles} * kTileKeys);
    return {range.origin, static_cast<int32_t>(core::min<int64_t>(end, core::kMaxTokens))};
  }

  // A split takes the share of the visited tiles that it was given of all keys, wherever those tiles lie.
  template <int kTileKeys>
  HEEDFUL_DEVICE core::TiledRange visit(const core::TiledRange& range, core::KeyRange wanted) const {
    static_assert(std::has_single_bit(uint32_t{kTileKeys}));
    const core::KeyRange given = overlap(range.keys, span_of<kTileKeys>(range));
    const core::KeyRange along = listed(overlap(range.keys, wanted));
    if (given.size() == 0 || along.size() == 0) return {};
    const int32_t origin = along.begin - ((along.begin - (row_.indices ? 0 : range.origin)) & (kTileKeys - 1));
    const int32_t tiles = core::ceil_div(along.end - origin, kTileKeys);
    if (given.size() == range.keys.size()) return {range.keys, origin, tiles};
    // FP32 is exact enough for a share, and the two splits at a boundary round it alike.
    const float tiles_per_key = static_cast<float>(tiles) / static_cast<float>(range.keys.size());
    const auto tile_at = [&](int32_t key) {
      const auto tile = static_cast<int32_t>(static_cast<float>(key - range.keys.begin) * tiles_per_key);
      return key == range.keys.end ? tiles : min(tile, tiles - 1);
    };
    const int32_t first = tile_at(given.begin);
    return {range.keys, origin + (first * kTileKeys), tile_at(given.end) - first};
  }

  // Returns the run of full squares around the middle of some listed keys. Most masks have patterns only at a row's
  // ends.
  HEEDFUL_DEVICE core::KeyRange without_patterns(core::KeyRange keys) const {
    if (!row_.patterns || mask_.marks_bias || keys.size() == 0) return keys;
    const int32_t first = keys.begin >> log_block_;
    const int32_t last = (keys.end - 1) >> log_block_;
    core::KeyRange run = keys;
#pragma unroll 2
    for (int32_t entry = first + arch::lane(); entry <= last; entry += arch::kWarpThreads) {
      if (row_.patterns[entry] == core::BlockRow::kFull) continue;
      if (2 * entry < first + last) {
        run.begin = max(run.begin, (entry + 1) << log_block_);
      } else {
        run.end = min(run.end, entry << log_block_);
      }
    }
    return overlap(keys, {arch::warp_max(run.begin), -arch::warp_max(-run.end)});
  }

  static HEEDFUL_DEVICE int32_t query_of(const tile::WarpRows& rows, const core::WorkItem& item, int row) {
    return min(item.first_query + rows.query_in_item(tile::row_in_warp(row)), item.len_q - 1);
  }

  // Returns a bit for each of this lane's elements of a row, as in tile/edge_mask.cuh.
  template <int kColumns>
  HEEDFUL_DEVICE uint32_t pattern_elements(int32_t pattern, int32_t query, const core::KeyTile& keys) const {
    constexpr int kWordKeys = core::BlockMask::kWordKeys;
    const int shift = kColumns < kWordKeys ? keys.first_key % kWordKeys : 0;
    const uint32_t* const words = &mask_.word(pattern, query, keys.first_key);
    uint32_t elements = 0;
#pragma unroll
    for (int column = 0; column < kColumns; column += kWordKeys) {
      elements |= tile::elements_among(words[column / kWordKeys] >> shift) << (column / tile::kQuadLanes);
    }
    return elements;
  }

  const core::KeyRanges& ranges_;
  const core::BlockMask& mask_;
  const core::BlockRow row_;
  const int32_t log_block_;
};

}  // namespace heedful::gpu
