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

}  // namespace heedful::gpu
