// Loads a tile of K or V with cp.async, where each warp of a CTA gathers some of its rows.
#pragma once

#include "cuda/common/items.cuh"

namespace heedful::gpu {

template <int kTileKeys, int kWarps, int kElementBytes>
class WarpGather {
 public:
  HEEDFUL_DEVICE WarpGather(const Call& call, const core::WorkItem& item, const core::KeyTile& keys, int warp,
                            bool in_copy)
      : first_row_(warp * kRows),
        rows_(call.problem.batching, item, has_rows() ? keys : core::KeyTile{}, first_row_, in_copy) {}

  // That of a bad page among this lane's rows, which then load as zeros.
  HEEDFUL_DEVICE const core::Fault& fault() const { return rows_.fault; }

  template <class Tile>
  HEEDFUL_DEVICE void copy(Tile& tile, const core::HeadTensor& tensor, int32_t head, int32_t dim,
                           arch::Reuse reuse = arch::Reuse::kLikely) const {
    if (!has_rows()) return;
    rows_.template copy<Tile>(tensor, head, {0, dim * kElementBytes}, tile.address(first_row_, 0), reuse);
  }

 private:
  // A warp takes whole periods of the swizzle, so some warps may have no rows.
  static constexpr int kRows = core::round_up(kTileKeys / kWarps, 8);
  static_assert(kTileKeys % kRows == 0);

  HEEDFUL_DEVICE bool has_rows() const { return kWarps * kRows == kTileKeys || first_row_ < kTileKeys; }

  int first_row_;
  tile::GatheredRows<kRows> rows_;
};

// Does the same for K and V in a quarter of the instructions, where each run of a warp's rows lies whole in one page.
template <int kTileKeys, int kWarps>
class WarpRuns {
 public:
  // Whether an item's tiles start at whole runs, and their rows fill kRowBytes.
  template <int kRowBytes>
  static HEEDFUL_DEVICE bool suit(const core::Problem& problem, const core::WorkItem& item) {
    const int32_t page_size = problem.batching.page_size;
    return 2 * problem.shape.dim == kRowBytes && 2 * problem.shape.dim_v == kRowBytes &&
           (page_size == 0 || (page_size | (item.leftpad + item.tiles.window.origin)) % kRunRows == 0);
  }

  // All of the tile's keys must exist.
  HEEDFUL_DEVICE WarpRuns(const core::Batching& batching, const core::WorkItem& item, int32_t first_key, int warp)
      : first_row_(warp * kRows) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      places_[run] = core::locate_slot(batching, item.slots, item.leftpad + first_key + first_row_ + (run * kRunRows));
      has_bad_page_ |= static_cast<bool>(core::check_page(batching, 0, places_[run].outer));
    }
  }

  HEEDFUL_DEVICE bool has_bad_page() const { return has_bad_page_; }

  template <class Tile>
  HEEDFUL_DEVICE void copy(Tile& tile, const core::HeadTensor& tensor, int32_t head, arch::Reuse reuse) const {
    constexpr int kRowLanes = arch::kChunksPerPanelRow;
    constexpr int kRowsAtOnce = arch::kWarpThreads / kRowLanes;
    const int own_row = arch::lane() / kRowLanes;
    const int own_chunk = arch::lane() % kRowLanes;
    const uint32_t first = arch::per_lane(tile.address(first_row_ + own_row, own_chunk));  // see cp_async
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto* source = static_cast<const uint16_t*>(tensor.data) + (own_chunk * kVecChannels) +
                           tensor.offset(places_[run].outer, places_[run].token + own_row, head);
#pragma unroll
      for (int row = 0; row < kRunRows; row += kRowsAtOnce, source += kRowsAtOnce * tensor.token_stride) {
        const uint32_t target =
            Tile::moved_along(first, row % kRowLanes) + (((run * kRunRows) + row) * arch::kPanelRowBytes);
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {
          arch::cp_async(target + (panel * Tile::kPanelBytes), source + (panel * kRowLanes * kVecChannels), true,
                         reuse);
        }
      }
    }
  }

 private:
  static constexpr int kRows = kTileKeys / kWarps;
  static constexpr int kRunRows = core::min(kRows, 16);
  static constexpr int kRuns = kRows / kRunRows;

  int first_row_;
  core::CachePlace places_[kRuns];
  bool has_bad_page_ = false;
};

}  // namespace heedful::gpu
