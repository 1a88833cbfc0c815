// The FP16-sums kernel's softmax: it replaces a tile's FP16 scores with FP16 P, computing in FP32. `score_factor`
// undoes the powers of two that scale the packed Q and K.
#pragma once

#include "cuda/packed/item.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/softmax.cuh"

namespace heedful::packed {

using core::DType;

// A tile's PV must stay under this, which leaves FP16 room for its rounding.
inline constexpr float kMaxFp16Sum = 0x1p15F;

// This softmax takes every option, through the code in cuda/tile that all kernels share.
template <Config kConfig>
class GeneralSoftmax {
 public:
  static constexpr int kKeys = kTileKeys<kConfig>;
  static_assert(kKeys * tile::OnlineSoftmax::kMaxProb * core::kMaxPackedSize <= kMaxFp16Sum);

  HEEDFUL_DEVICE GeneralSoftmax(const core::Problem& problem, const Item& item, int warp)
      : problem_(problem), item_(item), warp_(warp), scale_(tile::ScoreScale::of(problem, item.work)) {}

  HEEDFUL_DEVICE void reset() {
#pragma unroll
    for (tile::OnlineSoftmax& softmax : softmax_) softmax.reset();
  }

  HEEDFUL_DEVICE void make_probs(tile::OperandA<kKeys> (&fp16_tile)[kMTiles],
                                 tile::Fragment<kConfig.width> (&acc)[kMTiles], float score_factor,
                                 const core::KeyTile& keys, bool is_inner) {
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      tile::Fragment<kKeys> scores;
#pragma unroll
      for (int word = 0; word < kKeys / 4; ++word) {
        const float2 pair = arch::unpack<DType::kFloat16>(fp16_tile[m_tile].steps[word / 4][word % 4]);
        scores.values[2 * word] = pair.x * score_factor;
        scores.values[(2 * word) + 1] = pair.y * score_factor;
      }
      const tile::WarpRows rows = item_.rows_of(problem_.rules, warp_, m_tile);
      tile::Alibi alibi;
      alibi.load(problem_.scoring.alibi_slopes, item_.work, rows);
      tile::apply_score_terms(scores, scale_, alibi, problem_.scoring, rows, item_.work, keys);
      if (!is_inner) tile::hide_invisible(scores, rows, item_.work, keys);
      if (softmax_[m_tile].update(scores, scale_.softmax_scale)) acc[m_tile].scale_rows(softmax_[m_tile].correction);
      fp16_tile[m_tile].template round_from<DType::kFloat16>(scores);
    }
  }

  // All lanes call this together.
  HEEDFUL_DEVICE void finish(int m_tile, core::SoftmaxState (&states)[tile::kLaneRows]) const {
    softmax_[m_tile].finish(states, scale_.softmax_scale);
  }

 private:
  const core::Problem& problem_;
  const Item& item_;
  const int warp_;
  const tile::ScoreScale scale_;
  tile::OnlineSoftmax softmax_[kMTiles];
};

// This softmax masks the scores and finds their maximum in FP16, which is exact and takes half of the instructions.
template <Config kConfig>
class PlainSoftmax {
 public:
  static constexpr int kKeys = kTileKeys<kConfig>;
  using Fp16Tile = tile::OperandA<kKeys>;

  HEEDFUL_DEVICE PlainSoftmax(const core::Problem& problem, const Item& item, int warp)
      : problem_(problem), item_(item), warp_(warp) {}

  HEEDFUL_DEVICE void reset() {
    each_row([&](int m_tile, int row) { rows_[m_tile][row] = {}; });
  }

  HEEDFUL_DEVICE void make_probs(Fp16Tile (&fp16_tile)[kMTiles], tile::Fragment<kConfig.width> (&acc)[kMTiles],
                                 float score_factor, const core::KeyTile& keys, bool is_inner) {
    if (!is_inner || problem_.scoring.mask) hide(fp16_tile, keys, is_inner);
    // The factor is never 0, which would turn a hidden score into NaN.
    const float to_log2 = fmaxf(short_scale() * score_factor, 0x1p-126F);
    float largest[kMTiles][tile::kLaneRows];
    bool outgrown = false;
    each_row([&](int m_tile, int row) {
      largest[m_tile][row] =
          to_log2 * arch::largest_of_halves<kRowWords>([&](int word) { return word_at(fp16_tile[m_tile], row, word); });
      outgrown |= largest[m_tile][row] - rows_[m_tile][row].row_max > kHeadroomLog2;
    });
    if (__any_sync(arch::kAllLanes, outgrown)) {
      each_row([&](int m_tile, int row) {
        const float correction = rows_[m_tile][row].raise_row_max(tile::quad_max(largest[m_tile][row]));
        acc[m_tile].each_in_row(row, [&](float& value, int) { value *= correction; });
      });
    }
#pragma unroll
    for (int word = 0; word < kRowWords; ++word) {
#if __CUDA_ARCH__ == 800
      // Assembling this code for sm_120, ptxas would start too many exponentials at once, and spill.
      if (kConfig.width == 128 && word == kRowWords / 2) arch::keep_order();
#endif
      each_row([&](int m_tile, int row) {
        RowState& state = rows_[m_tile][row];
        const float2 scores = arch::unpack<DType::kFloat16>(word_at(fp16_tile[m_tile], row, word));
        const float low = arch::exp2(fmaf(scores.x, to_log2, -state.row_max));
        const float high = arch::exp2(fmaf(scores.y, to_log2, -state.row_max));
        state.row_sum += low + high;
        word_at(fp16_tile[m_tile], row, word) = arch::pack<DType::kFloat16>(low, high);
      });
    }
  }

  // All lanes call this together.
  HEEDFUL_DEVICE void finish(int m_tile, core::SoftmaxState (&states)[tile::kLaneRows]) const {
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      const RowState& state = rows_[m_tile][row];
      states[row] = {state.row_max * (problem_.scoring.scale / short_scale()), tile::quad_sum(state.row_sum)};
    }
  }

 private:
  static constexpr int kRowWords = kKeys / 8;
  static constexpr float kHeadroomLog2 = 6.0F;
  static_assert(kKeys * (1 << static_cast<int>(kHeadroomLog2)) * core::kMaxPackedSize <= kMaxFp16Sum);

  // As in tile::OnlineSoftmax, but `row_max` is a scaled score, since each tile has its own exponent.
  struct RowState {
    float row_max = -core::kLargestFloat;
    float row_sum = 0.0F;

    // Returns the factor that rescales the accumulator.
    HEEDFUL_DEVICE float raise_row_max(float largest) {
      if (!(largest - row_max > kHeadroomLog2)) return 1.0F;
      const float correction = arch::exp2(row_max - largest);
      row_max = largest;
      row_sum *= correction;
      return correction;
    }
  };

  template <class Visit>
  static HEEDFUL_DEVICE void each_row(Visit visit) {
#pragma unroll
    for (int index = 0; index < kMTiles * tile::kLaneRows; ++index)
      visit(index / tile::kLaneRows, index % tile::kLaneRows);
  }

  // Returns the word with a row's column 8 x `word` + lane_column(), and the next column.
  static HEEDFUL_DEVICE uint32_t& word_at(Fp16Tile& fp16_tile, int row, int word) {
    return fp16_tile.steps[word / 2][(word % 2 * 2) + row];
  }

  // Returns scale x log2(e), rounded to 13 bits. Its product with a score's 11 is exact, so however large a row's
  // maximum is, its P is 1. The scores' own rounding is four times coarser.
  HEEDFUL_DEVICE float short_scale() const {
    return __uint_as_float((__float_as_uint(problem_.scoring.scale * core::kLog2E) + 0x400U) & ~0x7FFU);
  }

  // Returns a bit for each of 32 columns from `first` on that lies in begin .. end - 1.
  static HEEDFUL_DEVICE uint32_t columns_between(int begin, int end, int first) {
    const auto before = [&](int column) { return __funnelshift_lc(~0U, 0, max(column - first, 0)); };
    return before(end) & ~before(begin);
  }

  HEEDFUL_DEVICE void hide(Fp16Tile (&fp16_tile)[kMTiles], const core::KeyTile& keys, bool is_inner) const {
    constexpr int kSpans = kKeys / arch::kWarpThreads;
    constexpr uint32_t kMinusInfinities = 0xFC00FC00;
    const core::ScoreTensor& mask = problem_.scoring.mask;
    const auto* const flags = static_cast<const uint8_t*>(mask.row(item_.work.sequence, item_.work.first_head, 0));
    bool shown[kSpans];
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const int column = (span * arch::kWarpThreads) + arch::lane();
      shown[span] = keys.holds(column);
      if (mask && shown[span]) shown[span] = __ldg(flags + ((keys.first_key + column) * mask.key_stride)) != 0;
    }
    uint32_t columns[kSpans];
    uint32_t all = ~0U;
#pragma unroll
    for (int span = 0; span < kSpans; ++span) all &= columns[span] = __ballot_sync(arch::kAllLanes, shown[span]);
    if (is_inner && all == ~0U) return;

    each_row([&](int m_tile, int row) {
      const int slide = item_.rows_of(problem_.rules, warp_, m_tile).query_in_item(tile::row_in_warp(row));
      const int begin = tile::sliding_column<kKeys>(item_.work.first_window.begin, keys) + slide;
      const int end = tile::sliding_column<kKeys>(item_.work.first_window.end, keys) + slide;
#pragma unroll
      for (int word = 0; word < kRowWords; ++word) {
        const int span = word / 4;
        const uint32_t own = (columns[span] & columns_between(begin, end, span * 32)) >> tile::lane_column();
        const uint32_t kept = arch::spread_top_bits(own << 7U, own << 6U, word % 4);
        word_at(fp16_tile[m_tile], row, word) =
            (word_at(fp16_tile[m_tile], row, word) & kept) | (kMinusInfinities & ~kept);
      }
    });
  }

  const core::Problem& problem_;
  const Item& item_;
  const int warp_;
  RowState rows_[kMTiles][tile::kLaneRows];
};

}  // namespace heedful::packed
