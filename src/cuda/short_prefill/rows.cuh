// Moves evenly spaced rows between a tensor and a swizzled tile. Every instruction counts in this kernel, so a thread
// keeps one pointer, and works out no row for itself.
#pragma once

#include "core/sequence.hpp"
#include "cuda/arch/copy.cuh"
#include "cuda/layout.hpp"

namespace heedful::short_prefill {

// One of kThreads takes a chunk of each panel, in every so many rows of one head.
template <int kThreads, int kChannels>
class RowMover {
 public:
  HEEDFUL_DEVICE RowMover(const core::HeadTensor& tensor, core::CachePlace first, int32_t head, int32_t dim)
      : tensor_(tensor),
        dim_(dim),
        own_(static_cast<uint16_t*>(tensor.data) + tensor.offset(first.outer, first.token + own_row(), head) +
             own_channel()) {}

  HEEDFUL_DEVICE void advance(int rows) { own_ += rows * tensor_.token_stride; }

  // Starts to fill the tile, with zeros after the first `rows` and past the tensor's channels.
  template <class Tile>
  HEEDFUL_DEVICE void load(Tile& tile, int rows, arch::Reuse reuse = arch::Reuse::kLikely) const {
    each_chunk(tile, rows, [&](uint32_t address, const uint16_t* chunk, bool exists) {
      arch::cp_async(address, chunk, exists, reuse);
    });
  }

  template <class Tile>
  HEEDFUL_DEVICE void store(Tile& tile, int rows) const {
    each_chunk(tile, rows, [](uint32_t address, uint16_t* chunk, bool exists) {
      const uint4 values = arch::load_chunk(address);
      if (exists) arch::store_global_chunk(chunk, values);
    });
  }

 private:
  static constexpr int kRowThreads = arch::kChunksPerPanelRow;
  static constexpr int kRowsAtOnce = kThreads / kRowThreads;
  static constexpr int kPanelChannels = kRowThreads * gpu::kVecChannels;

  static HEEDFUL_DEVICE int own_row() { return static_cast<int>(threadIdx.x % kThreads / kRowThreads); }
  static HEEDFUL_DEVICE int own_channel() { return static_cast<int>(threadIdx.x % kRowThreads) * gpu::kVecChannels; }

  template <class Tile, class Move>
  HEEDFUL_DEVICE void each_chunk(Tile& tile, int rows, Move move) const {
    const uint32_t first = arch::per_lane(tile.address(own_row(), threadIdx.x % kRowThreads));  // see cp_async
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int channel = panel * kPanelChannels;
      if (channel + kPanelChannels > kChannels && channel + own_channel() >= kChannels) break;
      const int own_rows = channel + own_channel() < dim_ ? rows - own_row() : 0;
      uint16_t* chunk = own_ + channel;
#pragma unroll
      for (int row = 0; row < Tile::kPanelBytes / arch::kPanelRowBytes; row += kRowsAtOnce) {
        move(Tile::moved_along(first, row % kRowThreads) + (row * arch::kPanelRowBytes) + (panel * Tile::kPanelBytes),
             chunk, row < own_rows);
        chunk += kRowsAtOnce * tensor_.token_stride;
      }
    }
    __syncwarp();
  }

  const core::HeadTensor& tensor_;
  const int32_t dim_;
  uint16_t* own_;
};

}  // namespace heedful::short_prefill
