// Prefetching for the kernels that work on a tile for long enough to fetch all of the next.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels/key_tiles.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// Fetches the next tile's rows a few lines at a time, under the arithmetic on this one. Hardware prefetchers
// follow neither pages nor rows that lie a token apart. It goes through several parts of the tile at once, since a core
// draws far less from memory in one stream than in a few.
class Prefetcher {
 public:
  static constexpr int kStreams = 4;
  static constexpr int kFetchBytes = kStreams * kLineBytes;

  Prefetcher(const TileRows& rows, int count, int64_t row_bytes)
      : stream_rows_(core::ceil_div(count, kStreams)),
        row_(rows.data()),
        end_(row_ + stream_rows_),
        row_bytes_(row_bytes) {}

  HEEDFUL_RULE void fetch() {
    if (!has_more()) return;
    for (const std::byte* row_end : row_ends_) __builtin_prefetch(row_end + offset_);
    offset_ += kLineBytes;
  }

  // Prefetches with no work between them gain nothing, so this loads a byte of each line.
  void wait_for_rest() {
    for (; has_more(); offset_ += kLineBytes) {
      for (const volatile std::byte* row_end : row_ends_) static_cast<void>(row_end[offset_]);
    }
  }

 private:
  // Goes on to each stream's next row if need be.
  HEEDFUL_RULE bool has_more() {
    if (offset_ < 0) [[likely]] {
      return true;
    }
    if (row_ == end_) return false;
    for (int stream = 0; stream < kStreams; ++stream) row_ends_[stream] = row_[stream * stream_rows_] + row_bytes_;
    ++row_;
    offset_ = -row_bytes_;
    return true;
  }

  int64_t stream_rows_;
  const std::byte* const* row_;  // the first stream's next
  const std::byte* const* end_;
  int64_t row_bytes_;
  std::array<const std::byte*, kStreams> row_ends_{};  // of the rows in hand
  int64_t offset_ = 0;                                 // from those ends
};

// For the rows of all the block's KV heads, which are adjacent if there are several.
inline Prefetcher prefetch(const Block& block, const CacheForm& cache, const KeyTile& tile) {
  return {tile.rows(cache.kind), tile.keys.size(), int64_t{block.kv_heads} * cache.row_bytes};
}

// For a task's first tile, which nothing has prefetched. Head by head it would come at half the speed or less.
inline void load_in_memory_order(const Block& block, const CacheForm& k, const CacheForm& v, const KeyTile& tile) {
  prefetch(block, k, tile).wait_for_rest();
  prefetch(block, v, tile).wait_for_rest();
}

// For the rows of the next tile.
struct Prefetchers {
  Prefetcher keys;
  Prefetcher values;

  HEEDFUL_RULE void fetch() {
    keys.fetch();
    values.fetch();
  }
};

}  // namespace heedful::cpu::HEEDFUL_ISA
