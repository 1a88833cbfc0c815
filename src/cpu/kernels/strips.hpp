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

HEEDFUL_RULE int strip_count(core::KeyRange tile) { return core::ceil_div(tile.size(), kStripKeys); }

// Counted from the tile's first. In the last streams it may lie past the tile's end, and then repeats its last row.
HEEDFUL_RULE int strip_key(int strips, int strip, int stream) { return (stream * strips) + strip; }

using StripRows = std::array<const std::byte*, kStripKeys>;

struct Strip {
  StripRows rows;
  StripRows ahead;  // those of a later strip, to prefetch
  int head;
  int index;
};

class Strips {
 public:
  Strips(const Block& block, CacheKind kind) : block_(block), cache_(block, kind) {
    constexpr int kAheadBytes = 8192;  // enough to cover memory's latency, and a small part of L1
    const int steps = core::ceil_div(kAheadBytes, kStripKeys * core::max(cache_.row_bytes, 2 * kLineBytes));
    strips_ahead_ = steps / block.kv_heads;
    heads_ahead_ = steps % block.kv_heads;
  }

  const CacheForm& cache() const { return cache_; }

  template <class Use>
  HEEDFUL_RULE void each(const KeyTiles& tiles, Stage& stage, Use use) const {
    const KeyTile& tile = tiles.current();
    const int strips = strip_count(tile.keys);
    const int heads = block_.kv_heads;
    const int64_t head_bytes = cache_.head_bytes;
    const bool staged = cache_.is_staged();
    for (int index = 0; index < strips; ++index) {
      StripRows rows = rows_of(tile, index, 0);
      StripRows ahead = later_rows(tiles, index + strips_ahead_, heads_ahead_);
      for (int head = 0; head < heads; ++head) {
        if (head + heads_ahead_ == heads) ahead = later_rows(tiles, index + strips_ahead_ + 1, 0);
        use(Strip{staged ? copy(stage, tile, index, head) : rows, ahead, head, index});
#pragma GCC unroll 4
        for (int stream = 0; stream < kStripKeys; ++stream) {
          rows[stream] += head_bytes;
          ahead[stream] += head_bytes;
        }
      }
    }
  }

 private:
  HEEDFUL_RULE StripRows rows_of(const KeyTile& tile, int index, int head) const {
    const HeadRows stored = cache_.rows(tile, head);
    StripRows rows;
#pragma GCC unroll 4
    for (int stream = 0; stream < kStripKeys; ++stream)
      rows[stream] = stored[strip_key(strip_count(tile.keys), index, stream)];
    return rows;
  }

  // Strips go on into the next tile. Past that there is nothing to prefetch, and any rows will do.
  HEEDFUL_RULE StripRows later_rows(const KeyTiles& tiles, int index, int head) const {
    const int in_next = index - strip_count(tiles.current().keys);
    if (in_next < 0) return rows_of(tiles.current(), index, head);
    return in_next < strip_count(tiles.next().keys) ? rows_of(tiles.next(), in_next, head)
                                                    : rows_of(tiles.current(), 0, head);
  }

  [[gnu::noinline]] StripRows copy(Stage& stage, const KeyTile& tile, int index, int head) const {
    StripRows rows;
    for (int stream = 0; stream < kStripKeys; ++stream) {
      const int key = core::min(strip_key(strip_count(tile.keys), index, stream), tile.keys.size() - 1);
      rows[stream] = stage.copy(block_, cache_, tile, head, key, stream);
    }
    return rows;
  }

  const Block& block_;
  CacheForm cache_;
  int strips_ahead_;
  int heads_ahead_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
