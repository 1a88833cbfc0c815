// Walks a block's keys tile by tile, finding their rows in the cache. Unreachable slots and pages are never read,
// and nor are the tiles that a mask hides from the whole block.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "cpu/kernels/records.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// The rows of K or V for a tile's keys. The last is repeated up to a multiple of kLineFloats.
using TileRows = std::array<const std::byte*, kMaxTileKeys>;
using StagedRows = std::array<std::byte, sizeof(FloatRow) * kMaxTileKeys>;

enum class CacheKind : uint8_t { kKeys, kValues };

struct KeyTile {
  core::KeyRange keys;  // empty after the last tile; listed keys are numbered as they are found
  TileRows k;           // of the block's first KV head
  TileRows v;

  HEEDFUL_RULE const TileRows& rows(CacheKind kind) const { return kind == CacheKind::kKeys ? k : v; }
};

class KeyTiles {
 public:
  // Tiles are cut at multiples of `tile_keys` from the start of `keys` whatever the block, so that the bits of a row's
  // result do not depend on the rows that it is grouped with. Under a block mask they follow its squares instead.
  KeyTiles(const Block& block, core::KeyRange keys, int tile_keys = kMaxTileKeys)
      : block_(block), masking_(block.masking()), origin_(keys.begin), tile_keys_(tile_keys) {
    if (const core::BlockMask* const mask = masking_.squares.mask) {
      origin_ = 0;
      tile_keys_ = core::min(tile_keys, mask->block_size);
    }
    core::VisibleKeys reach = block.reach(0, block.rows - 1);
    if (reach.sinks.end == reach.window.begin) reach = {{}, {reach.sinks.begin, reach.window.end}};
    left_ = overlap(reach, keys);
    find_next();
  }

  bool advance() {
    current_ ^= 1U;
    find_next();
    if (block_.decoded_records != nullptr)
      decode_records(*block_.problem, slots_of(current_), slots_of(current_ ^ 1U), block_.decoded_records);
    return current().keys.size() > 0;
  }

  const KeyTile& current() const { return tiles_[current_]; }
  const KeyTile& next() const { return tiles_[current_ ^ 1U]; }
  // Those of `keys` in the current tile that the masks and the bias leave alone.
  core::KeyRange unaltered(core::KeyRange keys) const { return masking_.unaltered(overlap(keys, current().keys)); }

 private:
  using TileSlots = std::array<Slot, kMaxTileKeys>;

  std::span<const Slot> slots_of(unsigned tile) const {
    return std::span(slots_[tile]).first(tiles_[tile].keys.size());
  }

  // Cuts the next tile that is not hidden from the start of `run`.
  core::KeyRange next_keys(core::KeyRange& run) const {
    while (run.size() > 0) {
      const int32_t shown = masking_.skip_squares(run);
      const int32_t offset = (shown - origin_) % tile_keys_;
      const core::KeyRange keys{core::max(shown - offset, run.begin),
                                shown + core::min(run.end - shown, tile_keys_ - offset)};
      run.begin = keys.end;
      if (masking_.count_shown(keys) > 0) return keys;
    }
    return {};
  }

  [[gnu::noinline]] void find_next() {
    // One task can take seconds, so the flag is read for each tile.
    check_interrupt(block_.interrupt);

    KeyTile& tile = tiles_[current_ ^ 1U];
    TileSlots& slots = slots_[current_ ^ 1U];
    block_.sequence->listed != nullptr ? find_listed(tile, slots) : find_adjacent(tile, slots);
    const int count = tile.keys.size();
    if (block_.decoded_records != nullptr) point_at_decoded(tile);
    for (int key = count; key % kLineFloats != 0; ++key) {
      tile.k[key] = tile.k[count - 1];
      tile.v[key] = tile.v[count - 1];
    }
  }

  // This and find_listed write the slots of records, and the rows of any other cache.
  void find_adjacent(KeyTile& tile, TileSlots& slots) {
    tile.keys = next_keys(left_.sinks);
    if (tile.keys.size() == 0) tile.keys = next_keys(left_.window);
    const int count = tile.keys.size();

    const core::Problem& problem = *block_.problem;
    const int32_t page_size = problem.batching.page_size;
    const int32_t first_slot = block_.sequence->leftpad + tile.keys.begin;
    for (int key = 0; key < count;) {
      const core::CachePlace place = core::locate_slot(problem.batching, block_.sequence->slots, first_slot + key);
      const int adjacent = page_size == 0 ? count : core::min(count - key, page_size - place.token);
      if (block_.decoded_records != nullptr) {
        for (int next = 0; next < adjacent; ++next) slots[key + next] = {place.outer, place.token + next, false};
      } else {
        point_at(problem.k, place, adjacent, &tile.k[key]);
        point_at(problem.v, place, adjacent, &tile.v[key]);
      }
      key += adjacent;
    }
  }

  // Vacant places leave no gap, so a tile needs no mask.
  void find_listed(KeyTile& tile, TileSlots& slots) {
    const int32_t first = left_.window.begin;
    const int count = block_.sequence->listed->gather(block_.first_kv_head, left_.window, slots.data(), tile_keys_);
    tile.keys = {first, first + count};
    if (block_.decoded_records != nullptr) return;
    const core::Problem& problem = *block_.problem;
    const core::ExtraCache& extra = problem.sparsity->extra;
    for (int key = 0; key < count; ++key) {
      point_at(slots[key].is_extra ? extra.k : problem.k, slots[key].place(), 1, &tile.k[key]);
      point_at(slots[key].is_extra ? extra.v : problem.v, slots[key].place(), 1, &tile.v[key]);
    }
  }

  void point_at(const core::HeadTensor& cache, core::CachePlace place, int count, const std::byte** rows) const {
    const auto* first = static_cast<const std::byte*>(cache.row(place.outer, place.token, block_.first_kv_head));
    const int64_t stride = cache.token_stride * core::element_bytes(cache.dtype);
    for (int key = 0; key < count; ++key) rows[key] = first + (key * stride);
  }

  // All tiles have the same rows, which are filled as each becomes the current one.
  void point_at_decoded(KeyTile& tile) const {
    const core::Problem& problem = *block_.problem;
    for (int key = 0; key < tile.keys.size(); ++key) {
      tile.v[key] = block_.decoded_records + (key * decoded_row_bytes(problem));
      tile.k[key] = tile.v[key] + (core::kRecordLatent * core::element_bytes(read_type(problem)));
    }
  }

  const Block& block_;
  Masking masking_;
  int32_t origin_;
  int32_t tile_keys_;
  core::VisibleKeys left_;
  unsigned current_ = 0;
  std::array<KeyTile, 2> tiles_;
  std::array<TileSlots, 2> slots_;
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
    type = read_type(problem);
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
