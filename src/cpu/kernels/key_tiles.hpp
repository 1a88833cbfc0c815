// Walks a block's keys tile by tile, finding their rows in the cache. Unreachable slots and pages are never read,
// and nor are the tiles that a mask hides from the whole block.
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

enum class CacheKind : uint8_t { kKeys, kValues };

struct KeyTile {
  core::KeyRange keys;  // empty after the last tile
  TileRows k;           // of the block's first KV head
  TileRows v;

  HEEDFUL_RULE const TileRows& rows(CacheKind kind) const { return kind == CacheKind::kKeys ? k : v; }
};

class KeyTiles {
 public:
  // Tiles are cut at multiples of `tile_keys` from the start of `keys` whatever the block, so that the bits of a row's
  // result do not depend on the rows that it is grouped with.
  KeyTiles(const Block& block, core::KeyRange keys, int tile_keys = kMaxTileKeys)
      : block_(block), masking_(block.masking()), origin_(keys.begin), tile_keys_(tile_keys) {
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
  // Those of `keys` in the current tile that the mask and the bias leave alone.
  core::KeyRange unaltered(core::KeyRange keys) const { return masking_.unaltered(overlap(keys, current().keys)); }

 private:
  core::KeyRange next_keys() {
    core::KeyRange& run = left_.sinks.size() > 0 ? left_.sinks : left_.window;
    const int32_t begin = run.begin;
    run.begin += core::min(run.size(), tile_keys_ - ((run.begin - origin_) % tile_keys_));
    return {begin, run.begin};
  }

  [[gnu::noinline]] void find_next(KeyTile& tile) {
    // One task can take seconds, so the flag is read for each tile.
    check_interrupt(block_.interrupt);

    tile.keys = next_keys();
    while (tile.keys.size() > 0 && masking_.count_shown(tile.keys) == 0) tile.keys = next_keys();
    const int count = tile.keys.size();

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
  MaskSummary masking_;
  int32_t origin_;
  int32_t tile_keys_;
  core::VisibleKeys left_;
  unsigned current_ = 0;
  std::array<KeyTile, 2> tiles_;
};

// One KV head's rows of a tile.
struct HeadRows {
  const std::byte* const* rows;
  int64_t offset;

  HEEDFUL_RULE const std::byte* operator[](int64_t key) const { return rows[key] + offset; }
};

// How a call's K or V is stored, and what reading it takes.
struct CacheForm {
  CacheKind kind;
  DType type;
  int dim;
  int row_bytes;
  int64_t head_bytes;  // from one KV head to the next
  bool rotated;        // as it is read

  HEEDFUL_RULE CacheForm(const Block& block, CacheKind which) : kind(which) {
    const core::Problem& problem = *block.problem;
    const bool keys = kind == CacheKind::kKeys;
    const core::HeadTensor& cache = keys ? problem.k : problem.v;
    type = cache.dtype;
    dim = keys ? problem.shape.dim : problem.shape.dim_v;
    row_bytes = dim * core::element_bytes(type);
    head_bytes = cache.head_stride * core::element_bytes(type);
    rotated = keys && problem.rotary && problem.rotary.keys == core::RotatedKeys::kAll;
  }

  // Whether a kernel cannot read the rows where they lie.
  HEEDFUL_RULE bool is_staged() const { return rotated || dim % kLanes != 0; }
  // Of the block's `head`th KV head.
  HEEDFUL_RULE HeadRows rows(const KeyTile& tile, int head) const {
    return {tile.rows(kind).data(), head * head_bytes};
  }
};

// Copies of a tile's rows in their stored type, rotated if need be, and padded with zeros to whole vectors.
class Staging {
 public:
  // All of a KV head's rows, copied only if they must be.
  [[gnu::noinline]] HeadRows rows(const Block& block, const CacheForm& cache, const KeyTile& tile, int head) {
    if (!cache.is_staged()) return cache.rows(tile, head);
    for (int key = 0; key < tile.keys.size(); ++key) rows_[key] = copy(block, cache, tile, head, key, key);
    for (int key = tile.keys.size(); key % kLineFloats != 0; ++key) rows_[key] = rows_[0];
    return {rows_.data(), 0};
  }

  // It lasts until `place` is used again.
  const std::byte* copy(const Block& block, const CacheForm& cache, const KeyTile& tile, int head, int key, int place) {
    const std::byte* const stored = cache.rows(tile, head)[key];
    const int64_t padded_bytes = int64_t{core::round_up(cache.dim, kLanes)} * core::element_bytes(cache.type);
    std::byte* const row = &copies_[place * padded_bytes];
    std::memset(row + cache.row_bytes, 0, padded_bytes - cache.row_bytes);
    if (cache.rotated) {
      const core::Rotary& rotary = block.problem->rotary;
      const int32_t slot = block.sequence->leftpad + tile.keys.begin + key;
      transfer_row({.from = stored,
                    .to = row,
                    .from_type = cache.type,
                    .to_type = cache.type,
                    .dim = cache.dim,
                    .rotary = &rotary,
                    .position = core::slot_rotary_position(rotary, block.sequence->slots, slot)});
    } else {
      std::memcpy(row, stored, cache.row_bytes);
    }
    return row;
  }

 private:
  alignas(kLineBytes) StagedRows copies_;
  TileRows rows_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
