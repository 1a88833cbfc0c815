// Gathers rows of K or V with cp.async, so that they may lie anywhere: in pages of any size, at any strides.
#pragma once

#include "cuda/arch/copy.cuh"
#include "plan/key_copy.hpp"

namespace heedful::tile {

struct ByteRange {
  int32_t begin;
  int32_t end;
};

// Prefetches the page table's entry for the key that lies `ahead` keys after a tile's first.
HEEDFUL_DEVICE void prefetch_pages(const core::Batching& batching, const core::WorkItem& item,
                                   const core::KeyTile& tile, int ahead) {
  if (batching.page_size == 0 || !tile.holds(ahead)) return;
  const core::Matrix<int32_t>& table = batching.page_table;
  const int32_t column = core::page_column(batching, item.leftpad + tile.first_key + ahead);
  arch::prefetch_line(table.data + (item.slots.outer * table.row_stride) + (column * table.column_stride));
}

// Prefetches some bytes of a row into L2.
HEEDFUL_DEVICE void prefetch_row(const core::HeadTensor& tensor, core::CachePlace place, int32_t head,
                                 ByteRange bytes) {
  const auto* const row = static_cast<const char*>(tensor.row(place.outer, place.token, head));
#pragma unroll 1
  for (int byte = bytes.begin; byte < bytes.end; byte += arch::kLineBytes) arch::prefetch_line_to_l2(row + byte);
}

// Where kRows rows of a tile lie in memory. A warp's lanes hold one row each for every round of 32. A row that must not
// be read lies nowhere.
template <int kRows>
class GatheredRows {
 public:
  static constexpr int32_t kNowhere = -1;  // the CachePlace::outer of such a row

  core::Fault fault;  // a bad page among this lane's rows

  // Takes each row's place from place_of(row), with no page table.
  template <class PlaceOf>
  HEEDFUL_DEVICE explicit GatheredRows(PlaceOf place_of) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = (round * arch::kWarpThreads) + arch::lane();
      places_[round] = kRows % arch::kWarpThreads == 0 || row < kRows ? place_of(row) : core::CachePlace{kNowhere, 0};
    }
  }

  // Looks up a tile's keys from `first_row` on: in the cache, or `in_copy`, in the rotated copy (plan/key_copy.hpp).
  HEEDFUL_DEVICE GatheredRows(const core::Batching& batching, const core::WorkItem& item, const core::KeyTile& tile,
                              int first_row, bool in_copy) {
    bool in_tile[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = (round * arch::kWarpThreads) + arch::lane();
      places_[round] = {kNowhere, 0};
      in_tile[round] = row < kRows && tile.holds(first_row + row);
      if (in_tile[round]) places_[round] = plan::locate_key(batching, item, tile.first_key + first_row + row, in_copy);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const core::Fault bad = core::check_page(batching, item.sequence, places_[round].outer);
      if (in_copy || !in_tile[round] || !bad) continue;
      fault = bad;
      places_[round].outer = kNowhere;
    }
  }

  // Starts to copy `bytes` of each row into a swizzled tile, with zeros after them and in rows that lie nowhere.
  // `destination` is the address of a row whose index is a multiple of 8. Neighbouring lanes take a whole cache line.
  // Only the first `rows` are written, a multiple of 8.
  template <class Tile>
  HEEDFUL_DEVICE void copy(const core::HeadTensor& tensor, int32_t head, ByteRange bytes, uint32_t destination,
                           arch::Reuse reuse = arch::Reuse::kLikely, int rows = kRows) const {
    destination = arch::per_lane(destination);  // see cp_async
    constexpr int kRowLanes = core::min(Tile::kRowChunks, arch::kChunksPerPanelRow);
    constexpr int kRowsAtOnce = arch::kWarpThreads / kRowLanes;
    constexpr int kLines = Tile::kRowChunks / kRowLanes;
    constexpr int kSwizzleRows = 8;
    const int own_row = arch::lane() / kRowLanes;
    const int own_chunk = arch::lane() % kRowLanes;
    const int own_bytes = bytes.end - bytes.begin - (own_chunk * arch::kChunkBytes);  // from that chunk on
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const core::CachePlace place = places_[round];
      const auto row = reinterpret_cast<uintptr_t>(tensor.row(place.outer, place.token, head)) + bytes.begin;
      const uint32_t existing = __ballot_sync(arch::kAllLanes, place.outer != kNowhere) >> own_row;
      // This calls copy_line(destination, source, bytes from there on, whether the row exists).
      const auto copy_rows = [&](int first, auto copy_line) {
        const uintptr_t source = __shfl_sync(arch::kAllLanes, row, first + own_row) + (own_chunk * arch::kChunkBytes);
        const int whole_periods = (round * arch::kWarpThreads) + (first / kSwizzleRows * kSwizzleRows);
        const uint32_t target =
            destination + Tile::offset((first % kSwizzleRows) + own_row, own_chunk) + Tile::offset(whole_periods, 0);
#pragma unroll
        for (int line = 0; line < kLines; ++line) {
          copy_line(target + (line * Tile::kPanelBytes),
                    reinterpret_cast<const char*>(source) + (line * arch::kLineBytes),
                    own_bytes - (line * arch::kLineBytes), (existing & (1U << first)) != 0);
        }
      };
      if (bytes.end % arch::kChunkBytes == 0) {
#pragma unroll
        for (int first = 0; first < core::min(kRows, arch::kWarpThreads); first += kRowsAtOnce) {
          if (first % kSwizzleRows == 0 && first >= rows) break;
          copy_rows(first, [&](uint32_t target, const char* source, int left, bool exists) {
            arch::cp_async(target, source, exists && left > 0, reuse);
          });
        }
      } else {
#pragma unroll 1
        for (int first = 0; first < core::min(rows, arch::kWarpThreads); first += kRowsAtOnce) {
          copy_rows(first, [](uint32_t target, const char* source, int left, bool exists) {
            arch::cp_async_bytes(target, source, exists ? core::clamp(left, 0, arch::kChunkBytes) : 0);
          });
        }
      }
    }
  }

  // A whole warp calls this, and each lane may ask for another row.
  HEEDFUL_DEVICE core::CachePlace place_of(int row) const {
    static_assert(kRounds == 1);
    return {__shfl_sync(arch::kAllLanes, places_[0].outer, row), __shfl_sync(arch::kAllLanes, places_[0].token, row)};
  }

  HEEDFUL_DEVICE void prefetch(const core::HeadTensor& tensor, int32_t head, ByteRange bytes) const {
    for (const core::CachePlace place : places_) {
      if (place.outer != kNowhere) prefetch_row(tensor, place, head, bytes);
    }
  }

 private:
  static constexpr int kRounds = core::ceil_div(kRows, arch::kWarpThreads);

  core::CachePlace places_[kRounds];
};

}  // namespace heedful::tile
