// Which of a tile's listed keys each query of a pass sees. Finder warps write this for the softmax.
#pragma once

#include "cuda/sparse/unions.hpp"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/score_terms.cuh"

namespace heedful::sparse {

inline constexpr int kSeenKeys = 64;

class alignas(8) SeenKeys {
 public:
  struct Rows {
    uint2 bits[tile::kLaneRows];
  };

  // A whole warp calls this, with a lane for each key from `first_key` on. `members` is as in ListedKey. Rows past the
  // pass's `queries` see every key that is loaded, since a row that sees none slows the softmax.
  HEEDFUL_DEVICE void write(int first_key, uint32_t members, int32_t queries) {
    if (members != 0) members |= ~0U << queries;
    uint32_t own = __ballot_sync(arch::kAllLanes, members != 0);
    if (queries > 1) {
#pragma unroll
      for (int query = 0; query < kMaxSharers; ++query) {
        const uint32_t bits = __ballot_sync(arch::kAllLanes, (members & (1U << query)) != 0);
        if (arch::lane() == query) own = bits;
      }
    }
    if (arch::lane() < kMaxSharers) bits_[arch::lane()][first_key / arch::kWarpThreads] = own;
    __syncwarp();
  }

  HEEDFUL_DEVICE Rows read(const tile::WarpRows& rows) const {
    const auto of_row = [&](int row) {
      return *reinterpret_cast<const uint2*>(bits_[min(rows.query_in_item(tile::row_in_warp(row)), kMaxSharers - 1)]);
    };
    return {{of_row(0), of_row(1)}};
  }

  // It also applies the scale's `factor`, as the masking of an edge tile does.
  template <int kKeys>
  static HEEDFUL_DEVICE void hide(tile::Fragment<kKeys>& scores, const Rows& seen, float factor) {
    static_assert(kKeys == kSeenKeys || 2 * kKeys == kSeenKeys);
    const uint32_t all = seen.bits[0].x & seen.bits[1].x & (kKeys == kSeenKeys ? seen.bits[0].y & seen.bits[1].y : ~0U);
    if (__all_sync(arch::kAllLanes, all == ~0U && factor == 1.0F)) return;
    tile::apply_factor(scores, factor);
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      tile::keep_elements(scores, row,
                          tile::elements_among(seen.bits[row].x) | (tile::elements_among(seen.bits[row].y) << 8U));
    }
  }

 private:
  uint32_t bits_[kMaxSharers][kSeenKeys / arch::kWarpThreads];
};

}  // namespace heedful::sparse
