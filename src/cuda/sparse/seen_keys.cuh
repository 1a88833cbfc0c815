// Which of a tile's listed keys each query of a pass sees. Producer warps write this, and a wgmma warpgroup reads it.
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

  // A whole warp calls this, with a lane for each of `Bits`' keys from `first_key` on. `members` is as in ListedKey.
  // Rows past the pass's `queries` see every key that is loaded, since a row that sees none slows the softmax.
  template <class Bits>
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
    if (arch::lane() < kMaxSharers)
      reinterpret_cast<Bits*>(bits_[arch::lane()])[first_key / (8 * sizeof(Bits))] = static_cast<Bits>(own);
    __syncwarp();
  }

  HEEDFUL_DEVICE Rows read(const tile::WarpRows& rows) const {
    const auto of_row = [&](int row) {
      return *reinterpret_cast<const uint2*>(bits_[min(rows.query_in_item(tile::row_in_warp(row)), kMaxSharers - 1)]);
    };
    return {{of_row(0), of_row(1)}};
  }

  // It also applies the scale's `factor`, as the masking of an edge tile does.
  static HEEDFUL_DEVICE void hide(tile::Fragment<kSeenKeys>& scores, const Rows& seen, float factor) {
    const uint32_t all = seen.bits[0].x & seen.bits[0].y & seen.bits[1].x & seen.bits[1].y;
    if (__all_sync(arch::kAllLanes, all == ~0U && factor == 1.0F)) return;
    tile::apply_factor(scores, factor);
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      tile::keep_elements(scores, row,
                          tile::elements_among(seen.bits[row].x) | (tile::elements_among(seen.bits[row].y) << 8U));
    }
  }

 private:
  uint8_t bits_[kMaxSharers][kSeenKeys / 8];
};

}  // namespace heedful::sparse
