// Walks a tile of K or V in the order that draws the most from memory: as four streams, each of which reads a quarter
// of the tile's tokens from end to end. A strip is the next token of each stream, for one KV head. Taking each head
// through the whole tile instead reaches little more than half of that speed, however well it is prefetched.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels/key_tiles.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

inline constexpr int kStripKeys = kQuad;
inline constexpr int kTileStrips = kMaxTileKeys / kStripKeys;
// A group of rows shares each vector of K or V.
inline constexpr int kGroupRows = 4;

// The queries or accumulators of a KV head with several groups would leave L1 between one strip and the next, so it
// takes two at a time. More would evict each other, since a token's size is usually a large power of two.
inline constexpr int kMaxDepth = 2;
HEEDFUL_RULE int depth_for(int rows) { return rows > kGroupRows ? kMaxDepth : 1; }

HEEDFUL_RULE int strip_count(core::KeyRange tile) {
  return core::ceil_div(tile.size(), kMaxDepth * kStripKeys) * kMaxDepth;
}

// Counted from the tile's first. In the last streams it may lie past the tile's end, and then repeats its last row.
HEEDFUL_RULE int strip_key(int strips, int strip, int stream) { return (stream * strips) + strip; }

using StripRows = std::array<const std::byte*, kStripKeys>;

struct Strip {
  const StripRows* rows;  // in a list of successive strips
  int64_t offset;         // of the KV head

  HEEDFUL_RULE const std::byte* row(int key) const { return rows[key / kStripKeys][key % kStripKeys] + offset; }
};

// One group of rows against `depth` strips, for each of some adjacent KV heads.
struct Sweep {
  Strip strip;
  Strip ahead;  // to prefetch
  int index;    // of the strip, in its tile
  int first_row;
  int heads;  // 1 unless the group is all of a head's rows
};

class Strips {
 public:
  Strips(const Block& block, CacheKind kind) : block_(block), cache_(block, kind) {
    constexpr int kAheadBytes = 8192;  // enough to cover memory's latency
    constexpr int kMinRowBytes = 2 * kLineBytes;
    static_assert(kAheadBytes / kStripKeys / kMinRowBytes + kMaxDepth <= kTileStrips);
    const int steps = core::ceil_div(kAheadBytes, kStripKeys * core::max(cache_.row_bytes, kMinRowBytes));
    strips_ahead_ = (steps / block.kv_heads) + depth_for(block.rows) - 1;
    heads_ahead_ = steps % block.kv_heads;
  }

  const CacheForm& cache() const { return cache_; }
  int count() const { return strip_count(tile_->keys); }

  // Prefetches go on into the next tile. Past that there is nothing to fetch, and any rows will do.
  [[gnu::noinline]] void start_tile(const KeyTiles& tiles) {
    tile_ = &tiles.current();
    const int wanted = count() + strips_ahead_ + 1;
    int listed = 0;
    for (const KeyTile* tile : {tile_, &tiles.next()}) {
      const int strips = strip_count(tile->keys);
      const TileRows& rows = tile->rows(cache_.kind);
      for (int strip = 0; strip < strips && listed < wanted; ++strip, ++listed) {
#pragma GCC unroll 4
        for (int stream = 0; stream < kStripKeys; ++stream)
          list_[listed][stream] = rows[strip_key(strips, strip, stream)];
      }
    }
    for (; listed < wanted; ++listed) list_[listed] = list_[listed - 1];
  }

  // Calls whole(sweep) for the groups of kGroupRows, and rest(sweep) for a head's last group if it has fewer.
  template <class Whole, class Rest>
  HEEDFUL_RULE void sweep(Staging& stage, Whole whole, Rest rest) {
    const int rows = block_.rows;
    const int heads = block_.kv_heads;
    const int depth = depth_for(rows);
    const int strips = count();
    const bool staged = cache_.is_staged();
    Lookahead ahead{&list_[strips_ahead_], heads_ahead_, heads, cache_.head_bytes};
    for (int index = 0; index < strips; index += depth) {
      for (int head = 0; head < heads;) {
        const int together = depth == 1 && !staged ? core::min(heads - head, heads - ahead.head) : 1;
        const Strip strip = staged ? copy(stage, index, head) : Strip{&list_[index], head * cache_.head_bytes};
        Sweep sweep{strip, ahead.take(together), index, head * rows, together};
        for (int row = 0; row < rows; row += kGroupRows, sweep.first_row += kGroupRows) {
          if (row == kGroupRows) sweep.ahead = ahead.take(1);
          row + kGroupRows <= rows ? whole(sweep) : rest(sweep);
        }
        head += together;
      }
    }
  }

 private:
  // Goes through the strips as they lie in memory, whatever the depth.
  struct Lookahead {
    const StripRows* rows;
    int head;
    int heads;
    int64_t head_bytes;

    HEEDFUL_RULE Strip take(int count) {
      const Strip first{rows, head * head_bytes};
      head += count;
      if (head == heads) {
        head = 0;
        ++rows;
      }
      return first;
    }
  };

  [[gnu::noinline]] Strip copy(Staging& stage, int index, int head) {
    for (int strip = 0; strip < depth_for(block_.rows); ++strip) {
      for (int stream = 0; stream < kStripKeys; ++stream) {
        const int key = core::min(strip_key(count(), index + strip, stream), tile_->keys.size() - 1);
        copies_[strip][stream] = stage.copy(block_, cache_, *tile_, head, key, (strip * kStripKeys) + stream);
      }
    }
    return {copies_.data(), 0};
  }

  const Block& block_;
  CacheForm cache_;
  int strips_ahead_;
  int heads_ahead_;
  const KeyTile* tile_ = nullptr;
  std::array<StripRows, 2 * kTileStrips> list_;
  std::array<StripRows, kMaxDepth> copies_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
