// Walks a block's keys tile by tile, finding their rows in the cache. Unreachable slots and pages are never read.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/kernels/rows.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

inline constexpr int kMaxTileKeys = 128;

// The rows of K or V for a tile's keys. The last is repeated up to a multiple of kLineFloats.
using TileRows = std::array<const std::byte*, kMaxTileKeys>;
using StagedRows = std::array<std::byte, sizeof(FloatRow) * kMaxTileKeys>;

struct KeyTile {
  core::KeyRange keys;  // empty after the last tile
  TileRows k;           // of the block's first KV head
  TileRows v;
};

class KeyTiles {
 public:
  // Tiles are cut at multiples of `tile_keys` from the start of `keys` whatever the block, so that the bits of a row's
  // result do not depend on the rows that it is grouped with.
  KeyTiles(const Block& block, core::KeyRange keys, int tile_keys)
      : block_(block), origin_(keys.begin), tile_keys_(tile_keys) {
    core::VisibleKeys reach = block.reach(0, block.rows - 1);
    if (reach.sinks.end == reach.window.begin) reach = {{}, {reach.sinks.begin, reach.window.end}};
    left_ = {overlap(reach.sinks, keys), overlap(reach.window, keys)};
    find_next(tiles_[1]);
  }

  bool advance() {
    current_ ^= 1U;
    find_next(tiles_[current_ ^ 1U]);
    return current().keys.size() > 0;
  }

  const KeyTile& current() const { return tiles_[current_]; }
  const KeyTile& next() const { return tiles_[current_ ^ 1U]; }

 private:
  [[gnu::noinline]] void find_next(KeyTile& tile) {
    core::KeyRange& run = left_.sinks.size() > 0 ? left_.sinks : left_.window;
    const int count = core::min(run.size(), tile_keys_ - ((run.begin - origin_) % tile_keys_));
    tile.keys = {run.begin, run.begin + count};
    run.begin += count;

    const core::Problem& problem = *block_.problem;
    const int32_t page_size = problem.batching.page_size;
    const int32_t first_slot = block_.sequence->leftpad + tile.keys.begin;
    for (int key = 0; key < count;) {
      const core::CachePlace place = core::locate_slot(problem.batching, block_.sequence->slots, first_slot + key);
      const int adjacent = page_size == 0 ? count : core::min(count - key, page_size - place.token);
      point_at(problem.k, place, adjacent, &tile.k[key]);
      point_at(problem.v, place, adjacent, &tile.v[key]);
      key += adjacent;
    }
    for (int key = count; key % kLineFloats != 0; ++key) {
      tile.k[key] = tile.k[count - 1];
      tile.v[key] = tile.v[count - 1];
    }
  }

  void point_at(const core::HeadTensor& cache, core::CachePlace place, int count, const std::byte** rows) const {
    const auto* first = static_cast<const std::byte*>(cache.row(place.outer, place.token, block_.first_kv_head));
    const int64_t stride = cache.token_stride * core::element_bytes(cache.dtype);
    for (int key = 0; key < count; ++key) rows[key] = first + (key * stride);
  }

  const Block& block_;
  int32_t origin_;
  int tile_keys_;
  core::VisibleKeys left_;
  unsigned current_ = 0;
  std::array<KeyTile, 2> tiles_;
};

// One KV head's rows of a tile.
struct HeadRows {
  const std::byte* const* rows;
  int64_t offset;

  HEEDFUL_RULE const std::byte* operator[](int key) const { return rows[key] + offset; }
};

// Copies of a tile's rows in their stored type, for those that a kernel cannot read where they lie.
class Stage {
 public:
  // The rows of the block's `head`th KV head, rotated if the call rotates keys as it reads them.
  HeadRows keys(const Block& block, const KeyTile& tile, int head) {
    const core::Problem& problem = *block.problem;
    const bool rotated = problem.rotary && problem.rotary.keys == core::RotatedKeys::kAll;
    return rows_of(block, problem.k, problem.shape.dim, tile.k, tile.keys, head, rotated);
  }

  HeadRows values(const Block& block, const KeyTile& tile, int head) {
    return rows_of(block, block.problem->v, block.problem->shape.dim_v, tile.v, tile.keys, head, false);
  }

 private:
  // The rows that it returns are whole vectors, padded with zeros, and last until its next call.
  [[gnu::noinline]] HeadRows rows_of(const Block& block, const core::HeadTensor& cache, int dim, const TileRows& rows,
                                     core::KeyRange keys, int head, bool rotated) {
    const int64_t bytes = core::element_bytes(cache.dtype);
    const HeadRows stored{rows.data(), head * cache.head_stride * bytes};
    if (!rotated && dim % kLanes == 0) return stored;

    const core::Rotary& rotary = block.problem->rotary;
    const int64_t row_bytes = core::round_up(dim, kLanes) * bytes;
    for (int key = 0; key < keys.size(); ++key) {
      std::byte* copy = &copies_[key * row_bytes];
      std::memset(copy + (dim * bytes), 0, row_bytes - (dim * bytes));
      if (rotated) {
        const int32_t slot = block.sequence->leftpad + keys.begin + key;
        transfer_row({.from = stored[key],
                      .to = copy,
                      .from_type = cache.dtype,
                      .to_type = cache.dtype,
                      .dim = dim,
                      .rotary = &rotary,
                      .position = core::slot_rotary_position(rotary, block.sequence->slots, slot)});
      } else {
        std::memcpy(copy, stored[key], dim * bytes);
      }
      rows_[key] = copy;
    }
    for (int key = keys.size(); key % kLineFloats != 0; ++key) rows_[key] = rows_[0];
    return {rows_.data(), 0};
  }

  alignas(kLineBytes) StagedRows copies_;
  TileRows rows_;
};

// Fetches the next tile's rows a few lines at a time, under the arithmetic on this one. Hardware prefetchers
// follow neither pages nor rows that lie a token apart. It goes through several parts of the tile at once, since a core
// draws far less from memory in one stream than in a few.
class Prefetcher {
 public:
  static constexpr int kStreams = 4;
  static constexpr int kFetchBytes = kStreams * kLineBytes;

  Prefetcher(const TileRows& rows, int count, int64_t row_bytes)
      : part_(core::ceil_div(count, kStreams)), row_(rows.data()), end_(row_ + part_), row_bytes_(row_bytes) {}

  HEEDFUL_RULE void fetch() {
    if (row_ == end_) return;
    for (int stream = 0; stream < kStreams; ++stream) __builtin_prefetch(row_[stream * part_] + done_);
    done_ += kLineBytes;
    if (done_ >= row_bytes_) {
      done_ = 0;
      ++row_;
    }
  }

 private:
  int64_t part_;
  const std::byte* const* row_;
  const std::byte* const* end_;
  int64_t row_bytes_;
  int64_t done_ = 0;
};

// For the rows of all the block's KV heads, which are adjacent if there are several.
inline Prefetcher prefetch_keys(const Block& block, const KeyTile& tile) {
  const core::Problem& problem = *block.problem;
  return {tile.k, tile.keys.size(), int64_t{block.kv_heads} * problem.shape.dim * core::element_bytes(problem.k.dtype)};
}

inline Prefetcher prefetch_values(const Block& block, const KeyTile& tile) {
  const core::Problem& problem = *block.problem;
  return {tile.v, tile.keys.size(),
          int64_t{block.kv_heads} * problem.shape.dim_v * core::element_bytes(problem.v.dtype)};
}

}  // namespace heedful::cpu::HEEDFUL_ISA
