// Loads rows of K or V one by one, so that they may lie anywhere: in pages of any size, at any strides.
#pragma once

#include "cuda/arch/memory.cuh"
#include "plan/key_copy.hpp"

namespace heedful::tile {

struct ByteRange {
  int32_t begin;
  int32_t end;
};

// The places of kRows rows of a tile, spread over a warp's lanes. Rows that must not be read have none.
template <int kRows>
class GatheredRows {
 public:
  HEEDFUL_DEVICE GatheredRows(const core::Batching& batching, const core::WorkItem& item, const core::KeyTile& tile,
                              int first_row, bool in_copy) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = (round * arch::kWarpThreads) + arch::lane();
      places_[round] = {kNowhere, 0};
      if (row < kRows && tile.holds(first_row + row)) {
        places_[round] = plan::locate_key(batching, item, tile.first_key + first_row + row, in_copy);
      }
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (!in_copy && core::check_page(batching, item.sequence, places_[round].outer)) places_[round].outer = kNowhere;
    }
  }

  // Starts to copy `bytes` of each row into a swizzled tile, with zeros after them and in rows that have no place.
  // `destination` is a row that is a multiple of 8. Neighbouring lanes take a whole cache line.
  template <class Tile>
  HEEDFUL_DEVICE void copy(const core::HeadTensor& tensor, int32_t head, ByteRange bytes, uint32_t destination) const {
    constexpr int kRowLanes = core::min(Tile::kRowChunks, arch::kChunksPerPanelRow);
    constexpr int kRowsAtOnce = arch::kWarpThreads / kRowLanes;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const core::CachePlace place = places_[round];
      const uintptr_t own = place.outer == kNowhere
                                ? 0
                                : reinterpret_cast<uintptr_t>(tensor.row(place.outer, place.token, head)) + bytes.begin;
#pragma unroll 2
      for (int first = 0; first < core::min(kRows, arch::kWarpThreads); first += kRowsAtOnce) {
        const int source_lane = first + (arch::lane() / kRowLanes);
        const uintptr_t address = __shfl_sync(arch::kAllLanes, own, source_lane);
#pragma unroll
        for (int line = 0; line < Tile::kRowChunks / kRowLanes; ++line) {
          const int chunk = (line * kRowLanes) + (arch::lane() % kRowLanes);
          const int count = core::clamp(bytes.end - bytes.begin - (chunk * arch::kChunkBytes), 0, arch::kChunkBytes);
          arch::copy_chunk(destination + Tile::offset((round * arch::kWarpThreads) + source_lane, chunk),
                           reinterpret_cast<const uint4*>(address) + chunk, address != 0 ? count : 0);
        }
      }
    }
  }

 private:
  static constexpr int kRounds = core::ceil_div(kRows, arch::kWarpThreads);
  static constexpr int32_t kNowhere = -1;

  core::CachePlace places_[kRounds];
};

}  // namespace heedful::tile
