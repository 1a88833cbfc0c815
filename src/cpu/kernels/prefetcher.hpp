// Prefetching for the kernel for many rows, which works on a tile for long enough to fetch all of the next.
#pragma once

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
inline Prefetcher prefetch(const Block& block, const CacheForm& cache, const KeyTile& tile) {
  return {tile.rows(cache.kind), tile.keys.size(), int64_t{block.kv_heads} * cache.row_bytes};
}

}  // namespace heedful::cpu::HEEDFUL_ISA
