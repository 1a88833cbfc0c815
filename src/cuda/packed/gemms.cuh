// A warp's QK and PV GEMMs with FP16 accumulators. K and V come straight from global memory, one fragment to each load.
//
// The warps share K and V through L1, with no barrier: each starts at a different quarter of the channels, so it brings
// that one from L2 and finds the other three in L1. A quarter is loaded while the one before is multiplied.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/arch/mma.cuh"
#include "cuda/packed/item.cuh"
#include "cuda/tile/fragment.cuh"

namespace heedful::packed {

using core::DType;

// Points to this lane's chunk of a tile's first fragment. A `step` is 16 channels, and a `group` is 16 tokens.
struct TileSource {
  const uint4* chunks;

  HEEDFUL_DEVICE TileSource at(int step, int group) const {
    return {chunks + (((step * core::kBlockFragments) + group) * arch::kWarpThreads)};
  }
  HEEDFUL_DEVICE uint4 load() const { return __ldg(chunks); }
};

// Q in shared memory, as each thread's own chunks. The first step stays in registers, so that two CTAs fit a Turing SM.
template <Config kConfig>
using QueryStore = uint4[kConfig.steps() - 1][kMTiles][kThreads];

template <Config kConfig>
class Gemms {
 public:
  using Scores = tile::OperandA<kTileKeys<kConfig>>;
  using Accumulator = tile::Fragment<kConfig.width>;

  HEEDFUL_DEVICE Gemms(QueryStore<kConfig>& store, TileSource queries, TileSource first_keys, int warp)
      : store_(store), warp_(warp) {
#pragma unroll
    for (int index = 0; index < kQuarterSteps * kGroups; ++index) {
      prefetched_[index / kGroups][index % kGroups] =
          own_quarter(first_keys, 0).at(index / kGroups, index % kGroups).load();
    }
#pragma unroll
    for (int index = 0; index < kConfig.steps() * kMTiles; ++index) {
      const int step = index / kMTiles;
      const int m_tile = index % kMTiles;
      query(step, m_tile) =
          own_quarter(queries, step / kQuarterSteps).at(step % kQuarterSteps, (warp * kMTiles) + m_tile).load();
    }
  }

  // Calls midway() after half of the channels, and ends by starting to load `values`.
  template <class Midway>
  HEEDFUL_DEVICE void gemm_qk(Scores (&scores)[kMTiles], TileSource keys, TileSource values, Midway midway) {
    each_quarter(keys, values, [&](int quarter, auto take) {
      if (quarter == kWarps / 2) midway();
#pragma unroll
      for (int step = 0; step < kQuarterSteps; ++step) {
        uint32_t a[kMTiles][4];
#pragma unroll
        for (int m_tile = 0; m_tile < kMTiles; ++m_tile)
          to_words(a[m_tile], query((quarter * kQuarterSteps) + step, m_tile));
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const uint4 b = take(step, group);
#pragma unroll
          for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
            if (quarter == 0 && step == 0) to_words(scores[m_tile].steps[group], {});
            multiply(scores[m_tile].steps[group], a[m_tile], b);
          }
        }
      }
    });
  }

  // Each quarter is accumulated over the tile's keys in FP16, and then added to `out` in FP32, times `factor`.
  HEEDFUL_DEVICE void gemm_pv(Accumulator (&out)[kMTiles], const Scores (&probs)[kMTiles], float factor,
                              TileSource values, TileSource next_keys) {
    each_quarter(values, next_keys, [&](int quarter, auto take) {
      // Without this the additions would sink to the end, and then, for want of registers, the loads to their uses.
      arch::keep_order();
      QuarterAcc acc = {};
#pragma unroll
      for (int index = 0; index < kGroups * kQuarterSteps; ++index) {
        const int group = index / kQuarterSteps;
        const int step = index % kQuarterSteps;
        const uint4 b = take(step, group);
#pragma unroll
        for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
          multiply(acc[m_tile].steps[step], probs[m_tile].steps[group], b);
        }
      }
      add(out, quarter, acc, factor);
    });
  }

  // Puts the accumulator's quarters, which each warp holds in its own order, in channel order.
  static HEEDFUL_DEVICE void put_in_order(Accumulator& out, int warp) {
#pragma unroll
    for (int bit = 1; bit < kWarps; bit *= 2) {
#pragma unroll
      for (int index = 0; index < kWarps * kQuarterValues; ++index) {
        if ((index & (bit * kQuarterValues)) != 0) continue;
        const float low = out.values[index];
        const float high = out.values[index + (bit * kQuarterValues)];
        out.values[index] = (warp & bit) != 0 ? high : low;
        out.values[index + (bit * kQuarterValues)] = (warp & bit) != 0 ? low : high;
      }
    }
  }

 private:
  static constexpr int kGroups = Scores::kSteps;  // of 16 keys
  static constexpr int kQuarterSteps = kConfig.steps() / kWarps;
  static constexpr int kQuarterValues = kConfig.width / 2 / kWarps;  // per lane and M tile
  using QuarterAcc = tile::OperandA<kConfig.width / kWarps>[kMTiles];

  static HEEDFUL_DEVICE void to_words(uint32_t (&words)[4], uint4 chunk) {
    words[0] = chunk.x;
    words[1] = chunk.y;
    words[2] = chunk.z;
    words[3] = chunk.w;
  }

  static HEEDFUL_DEVICE void multiply(uint32_t (&acc)[4], const uint32_t (&a)[4], uint4 b) {
    arch::mma<DType::kFloat16>(acc, a, b.x, b.y);
    arch::mma<DType::kFloat16>(acc + 2, a, b.z, b.w);
  }

  static HEEDFUL_DEVICE void add(Accumulator (&out)[kMTiles], int quarter, const QuarterAcc& acc, float factor) {
#pragma unroll
    for (int index = 0; index < kMTiles * kQuarterValues / 2; ++index) {
      const int m_tile = index % kMTiles;
      const int word = index / kMTiles;
      const float2 pair = arch::unpack<DType::kFloat16>(acc[m_tile].steps[word / 4][word % 4]);
      float* const totals = out[m_tile].values + (quarter * kQuarterValues) + (2 * word);
      totals[0] = fmaf(pair.x, factor, totals[0]);
      totals[1] = fmaf(pair.y, factor, totals[1]);
      arch::pin(totals[0]);
      arch::pin(totals[1]);
    }
  }

  HEEDFUL_DEVICE uint4& query(int step, int m_tile) {
    return step == 0 ? first_query_step_[m_tile] : store_[step - 1][m_tile][threadIdx.x];
  }

  HEEDFUL_DEVICE TileSource own_quarter(TileSource tile, int quarter) const {
    return tile.at((quarter ^ warp_) * kQuarterSteps, 0);
  }

  // Calls use(quarter, take), where take(step, group) returns a fragment and starts to load the next quarter's.
  template <class Use>
  HEEDFUL_DEVICE void each_quarter(TileSource tile, TileSource following, Use use) {
#pragma unroll
    for (int quarter = 0; quarter < kWarps; ++quarter) {
      const TileSource next = quarter + 1 < kWarps ? own_quarter(tile, quarter + 1) : own_quarter(following, 0);
      use(quarter, [&](int step, int group) {
        const uint4 fragment = prefetched_[step][group];
        prefetched_[step][group] = next.at(step, group).load();
        return fragment;
      });
    }
  }

  QueryStore<kConfig>& store_;
  const int warp_;
  uint4 first_query_step_[kMTiles];
  uint4 prefetched_[kQuarterSteps][kGroups];
};

}  // namespace heedful::packed
