// A warp's two products with FP16 sums. K and V come straight from global memory, a fragment to each load; the block's
// warps share them through L1.
#pragma once

#include "cuda/arch/copy.cuh"
#include "cuda/arch/mma.cuh"
#include "cuda/packed/config.hpp"
#include "cuda/tile/fragment.cuh"

namespace heedful::packed {

using core::DType;

// A tile of K or V, at this lane's chunk of its first fragment.
struct TileSource {
  const uint4* chunks;

  HEEDFUL_DEVICE const uint4* at(int step, int group) const {
    return chunks + (((step * core::kBlockFragments) + group) * arch::kWarpThreads);
  }
};

// Each thread's own chunks of the steps of Q that it does not hold.
template <Config kConfig>
using QueryStore = arch::Tiles<uint4[kSlabs][kThreads], kConfig.steps() - kConfig.held_steps()>;

template <Config kConfig>
class Products {
 public:
  static constexpr int kGroups = kConfig.tile_keys() / core::kFragmentSide;
  using Scores = tile::LeftOperand<kConfig.tile_keys()>;

  HEEDFUL_DEVICE Products(QueryStore<kConfig>& store, TileSource queries, TileSource first_keys, int warp, uint32_t sink)
      : store_(store), warp_(warp), sink_(sink) {
#pragma unroll
    for (int index = 0; index < kAhead; ++index) ahead_[index] = __ldg(own(first_keys, index / kGroups, index % kGroups));
#pragma unroll
    for (int step = 1; step < kPrefetchSteps; ++step) prefetch(first_keys, step);
#pragma unroll
    for (int index = 0; index < kSteps * kSlabs; ++index) {
      query(index / kSlabs, index % kSlabs) = __ldg(own(queries, index / kSlabs, index % kSlabs) + warp * kSlabs * 32);
    }
  }

  // `following` is the tile that is used next.
  HEEDFUL_DEVICE void multiply_keys(Scores (&scores)[kSlabs], TileSource keys, TileSource following) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t left[kSlabs][4];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) spread(left[slab], query(step, slab));
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint4 right = take(keys, following, step, group);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          if (step == 0) spread(scores[slab].steps[group], {});
          multiply(scores[slab].steps[group], left[slab], right);
        }
      }
    }
  }

  // Each 16 channels are summed over the tile's keys in FP16, and then added to `out` in FP32.
  HEEDFUL_DEVICE void multiply_values(tile::Fragment<kConfig.width> (&out)[kSlabs], const Scores (&weights)[kSlabs],
                                      float factor, TileSource values, TileSource following) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t sums[kSlabs][4] = {};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint4 right = take(values, following, step, group);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) multiply(sums[slab], weights[slab].steps[group], right);
      }
#pragma unroll
      for (int index = 0; index < 4 * kSlabs; ++index) {
        const float2 pair = arch::unpack<DType::kFloat16>(sums[index / 4][index % 4]);
        float* const totals = out[index / 4].values + (8 * step) + (index % 4 * 2);
        totals[0] = fmaf(pair.x, factor, totals[0]);
        totals[1] = fmaf(pair.y, factor, totals[1]);
      }
    }
  }

  HEEDFUL_DEVICE void prefetch_tile(TileSource tile) const {
    if (!(kConfig.variant & 2)) return;
#pragma unroll
    for (int step = 0; step < kSteps; step += 8 / kGroups) touch(tile.at(step + 2 * warp_ / kGroups, 2 * warp_ % kGroups) + arch::lane());
  }
  HEEDFUL_DEVICE void touch(const uint4* p) const {
#if !HEEDFUL_FOR_TURING
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(sink_), "l"(p));
#endif
  }

  // Undoes the order of a warp's steps in its sums.
  static HEEDFUL_DEVICE void put_in_order(tile::Fragment<kConfig.width>& out, int warp) {
    if (!(kConfig.variant & 1)) return;
    constexpr int kQuarter = kConfig.width / 2 / kWarps;
#pragma unroll
    for (int bit = 1; bit < kWarps; bit *= 2) {
#pragma unroll
      for (int index = 0; index < kWarps * kQuarter; ++index) {
        if ((index & (bit * kQuarter)) != 0) continue;
        const float low = out.values[index];
        const float high = out.values[index + (bit * kQuarter)];
        out.values[index] = (warp & bit) != 0 ? high : low;
        out.values[index + (bit * kQuarter)] = (warp & bit) != 0 ? low : high;
      }
    }
  }

 private:
  static constexpr int kSteps = kConfig.steps();
  static constexpr int kHeld = kConfig.held_steps();
  static constexpr int kAhead = (kConfig.variant & 64) ? 8 : 4;  // fragments on their way from L1
  // 12 KB cover the way from L2, and leave room in the smallest L1.
  static constexpr int kPrefetchSteps = core::min(24 / kGroups, kSteps);

  static HEEDFUL_DEVICE void spread(uint32_t (&words)[4], uint4 chunk) {
    words[0] = chunk.x;
    words[1] = chunk.y;
    words[2] = chunk.z;
    words[3] = chunk.w;
  }

  static HEEDFUL_DEVICE void multiply(uint32_t (&sums)[4], const uint32_t (&left)[4], uint4 right) {
    arch::mma<DType::kFloat16>(sums, left, right.x, right.y);
    arch::mma<DType::kFloat16>(sums + 2, left, right.z, right.w);
  }

  HEEDFUL_DEVICE uint4& query(int step, int slab) {
    if constexpr (kHeld < kSteps) {
      if (step >= kHeld) return store_.at[step - kHeld][slab][threadIdx.x];
    }
    return held_[step][slab];
  }

  HEEDFUL_DEVICE void prefetch(TileSource tile, int step) const {
    if (kConfig.variant & 32) touch(tile.at(step, 2 * warp_ % kGroups) + arch::lane());
  }

  HEEDFUL_DEVICE const uint4* own(TileSource tile, int step, int group) const {
    constexpr int kQuarter = kSteps / kWarps;
    if (!(kConfig.variant & 1)) return tile.at(step, group);
    return TileSource{tile.at((step / kQuarter ^ warp_) * kQuarter, 0)}.at(step % kQuarter, group);
  }

  // Returns the next fragment, and asks for later ones.
  HEEDFUL_DEVICE uint4 take(TileSource tile, TileSource following, int step, int group) {
    const auto tile_of = [&](int later_step) { return later_step < kSteps ? tile : following; };
    if (group == 0) prefetch(tile_of(step + kPrefetchSteps), (step + kPrefetchSteps) % kSteps);
    const int later = (step * kGroups) + group + kAhead;
    const uint4 fragment = ahead_[later % kAhead];
    ahead_[later % kAhead] = __ldg(own(tile_of(later / kGroups), later / kGroups % kSteps, later % kGroups));
    return fragment;
  }

  QueryStore<kConfig>& store_;
  const int warp_;
  const uint32_t sink_;
  uint4 held_[core::max(kHeld, 1)][kSlabs];
  uint4 ahead_[kAhead];
};

}  // namespace heedful::packed
