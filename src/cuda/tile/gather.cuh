// Loads rows of K or V one by one, so that they may lie anywhere: in pages of any size, at any strides.
#pragma once

#include "cuda/arch/memory.cuh"
#include "plan/key_copy.hpp"

namespace heedful::tile {

// The addresses of kRows rows of a tile, spread over a warp's lanes. Rows that must not be read have none.
template <int kRows>
class GatheredRows {
 public:
  HEEDFUL_DEVICE GatheredRows(const core::Batching& batching, const core::HeadTensor& tensor,
                              const core::WorkItem& item, const core::KeyTile& tile, int first_row, bool in_copy) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = (round * arch::kWarpThreads) + arch::lane();
      addresses_[round] = 0;
      if (row >= kRows || !tile.holds(first_row + row)) continue;
      const core::CachePlace place = plan::locate_key(batching, item, tile.first_key + first_row + row, in_copy);
      if (!in_copy && core::check_page(batching, item.sequence, place.outer)) continue;
      addresses_[round] = reinterpret_cast<uintptr_t>(tensor.row(place.outer, place.token, item.kv_head));
    }
  }

  // Calls visit(row, chunk, source, bytes) for this lane's share of the rows' kChunks chunks. Neighbouring lanes take
  // a whole cache line. Past `row_bytes`, and in rows with no address, `bytes` is 0.
  template <int kChunks, class Visit>
  HEEDFUL_DEVICE void each_chunk(int32_t row_bytes, Visit visit) const {
    constexpr int kRowLanes = core::min(kChunks, arch::kChunksPerPanelRow);
    constexpr int kRowsAtOnce = arch::kWarpThreads / kRowLanes;
#pragma unroll
    for (int first = 0; first < kRows; first += kRowsAtOnce) {
      const int row = first + (arch::lane() / kRowLanes);
      const uintptr_t address = __shfl_sync(arch::kAllLanes, addresses_[first / arch::kWarpThreads], row);
#pragma unroll
      for (int line = 0; line < kChunks / kRowLanes; ++line) {
        const int chunk = (line * kRowLanes) + (arch::lane() % kRowLanes);
        const int bytes = core::clamp(row_bytes - (chunk * arch::kChunkBytes), 0, arch::kChunkBytes);
        visit(row, chunk, reinterpret_cast<const uint4*>(address) + chunk, address != 0 ? bytes : 0);
      }
    }
  }

  template <class Tile>
  HEEDFUL_DEVICE void copy_into(const Tile& tile, int32_t row_bytes) const {
    each_chunk<Tile::kRowChunks>(row_bytes, [&](int row, int chunk, const void* source, int bytes) {
      arch::copy_chunk(tile.address(row, chunk), source, bytes);
    });
  }

 private:
  static constexpr int kRounds = core::ceil_div(kRows, arch::kWarpThreads);

  uintptr_t addresses_[kRounds];
};

}  // namespace heedful::tile
