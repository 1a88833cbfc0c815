// The online softmax of a warp's rows.
#pragma once

#include "core/softmax_state.hpp"
#include "cuda/tile/edge_mask.cuh"

namespace heedful::tile {

// The reductions over the threads that share a row; in a Fragment, a quad. All of them must call these together.
struct RowsOfQuads {
  static constexpr int kRows = kLaneRows;  // per thread
  static constexpr float kHeadroomLog2 = 8.0F;

  static HEEDFUL_DEVICE bool any(bool condition) { return __any_sync(arch::kAllLanes, condition); }
  static HEEDFUL_DEVICE float max(float value) { return quad_max(value); }
  static HEEDFUL_DEVICE float sum(float value) { return quad_sum(value); }
};

// P is exp(score - row_max). As in FlashAttention-4, `row_max` is raised only when a score exceeds it by the headroom,
// so nearly every tile skips the exchange of maxima and the rescaling of the accumulator. In `update` each row decides
// for itself. The optimistic update succeeds or fails for the whole warp, whose rows are of one sequence.
template <class Rows>
class SoftmaxOver {
 public:
  static constexpr float kMaxProb = 0x1p8F;  // the largest P from `update`; it fits every operand type
  static_assert(Rows::kHeadroomLog2 <= 8.0F && Rows::kRows <= 2);

  // The factors that rescale the accumulator's rows to the new `row_max`.
  float correction[Rows::kRows];

  HEEDFUL_DEVICE void reset() {
#pragma unroll
    for (int row = 0; row < Rows::kRows; ++row) {
      row_max_[row] = -core::kInfinity;
      row_sum_[row] = 0.0F;
    }
  }

  // Replaces the scores with P, scaling them by `softmax_scale`, which is positive. Returns whether `correction` must
  // be applied; that is the same in all lanes.
  template <class Scores>
  HEEDFUL_DEVICE bool update(Scores& scores, float softmax_scale) {
    const float to_log2 = softmax_scale * core::kLog2E;
    Survey survey = survey_of(scores, to_log2);
    const bool corrected = Rows::any(survey.is_unusual);
    if (corrected) raise_row_max(scores, survey.largest, survey.offset, to_log2);
    exponentiate(scores, survey.offset, to_log2);
    return corrected;
  }

  // Does the same for a warp's M tiles, and calls rescale(m_tile) where `correction` must be applied. No branch follows
  // the exponentials, so ptxas can spread them among the instructions of an mma.sync PV.
  template <int kMTiles, class Scores, class Rescale>
  static HEEDFUL_DEVICE void update_all(SoftmaxOver (&softmaxes)[kMTiles], Scores (&scores)[kMTiles],
                                        float softmax_scale, Rescale rescale) {
    const float to_log2 = softmax_scale * core::kLog2E;
    Survey surveys[kMTiles];
    bool is_unusual = false;
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      surveys[m_tile] = softmaxes[m_tile].survey_of(scores[m_tile], to_log2);
      is_unusual |= surveys[m_tile].is_unusual;
    }
    if (Rows::any(is_unusual)) {
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        softmaxes[m_tile].raise_row_max(scores[m_tile], surveys[m_tile].largest, surveys[m_tile].offset, to_log2);
        rescale(m_tile);
      }
    }
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile)
      softmaxes[m_tile].exponentiate(scores[m_tile], surveys[m_tile].offset, to_log2);
  }

  // Seeds `row_max` for try_optimistic_update, from a few scores at both ends of the first tile.
  template <int kColumns>
  HEEDFUL_DEVICE void estimate_row_max(Fragment<kColumns>& scores) {
    constexpr int kLast = Fragment<kColumns>::kPerRow - 1;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      row_max_[row] = quad_max(
          fmaxf(fmaxf(scores.at(row, 0), scores.at(row, 1)), fmaxf(scores.at(row, kLast - 1), scores.at(row, kLast))));
    }
  }

  // The optimistic softmax: like `update`, with P rounded into `probs`, but it assumes that `row_max` still serves. It
  // skips the search for the maximum, and checks the tile's sums instead. If the check fails it returns false in all
  // lanes, with the state unchanged. kRowSumInFp16 takes half the additions, and errs by up to 2^-8 of a lane's sum for
  // the tile.
  //
  // A row of which this lane sees nothing needs no `row_max`. Under a mask it may have none for many tiles.
  template <DType kType, bool kRowSumInFp16, int kColumns>
  HEEDFUL_DEVICE bool try_optimistic_update(Fragment<kColumns>& scores, float softmax_scale, const Elements& visible,
                                            OperandA<kColumns>& probs) {
    const float to_log2 = softmax_scale * core::kLog2E;
    const auto offset_of = [&](int row) { return visible.of_row[row] != 0 ? row_max_[row] * to_log2 : 0.0F; };
    const float offset[kLaneRows] = {offset_of(0), offset_of(1)};
    Fragment<kColumns> powers = scores;
    float tile_sums[kLaneRows] = {-0.0F, -0.0F};  // adding to this zero is free
    powers.each([&](float& power, int row) {
      power = arch::exp2(fmaf(power, to_log2, -offset[row]));
      if (!kRowSumInFp16) tile_sums[row] += power;
    });
    probs.template round_from<kType>(powers);
    if constexpr (kRowSumInFp16) {
      static_assert(kType == DType::kFloat16);
      tile_sums[0] = sum_halves(probs, 0);
      tile_sums[1] = sum_halves(probs, 1);
    }
    const bool still_serves = tile_sums[0] + tile_sums[1] <= kMaxTileSum && !is_huge(offset[0]) && !is_huge(offset[1]);
    if (!__all_sync(arch::kAllLanes, still_serves)) return false;
    row_sum_[0] += tile_sums[0];
    row_sum_[1] += tile_sums[1];
    return true;
  }

  // Gives the rows' final states. All lanes call it together, after the last tile.
  HEEDFUL_DEVICE void finish(core::SoftmaxState (&states)[Rows::kRows], float softmax_scale) const {
#pragma unroll
    for (int row = 0; row < Rows::kRows; ++row) states[row] = {row_max_[row] * softmax_scale, Rows::sum(row_sum_[row])};
  }

 private:
  static constexpr float kMaxTileSum = 0x1p15F;  // so that each P fits FP16
  static constexpr float kHugeLog2 = 1024.0F;    // up to here, an offset's own rounding is under 2^-14

  // What one lane sees of a tile before it takes the exponentials.
  struct Survey {
    float largest[Rows::kRows];
    float offset[Rows::kRows];
    bool is_unusual;  // It needs raise_row_max.
  };

  template <class Scores>
  HEEDFUL_DEVICE Survey survey_of(Scores& scores, float to_log2) const {
    Survey survey{};
#pragma unroll
    for (int row = 0; row < Rows::kRows; ++row) {
      survey.largest[row] = lane_max(scores, row);
      survey.offset[row] = row_max_[row] * to_log2;
      survey.is_unusual |= outgrows(survey.largest[row], row, to_log2) | is_huge(survey.offset[row]);
    }
    return survey;
  }

  template <class Scores>
  HEEDFUL_DEVICE void exponentiate(Scores& scores, const float (&offset)[Rows::kRows], float to_log2) {
    scores.each([&](float& score, int row) {
      score = arch::exp2(fmaf(score, to_log2, -offset[row]));
      row_sum_[row] += score;
    });
  }

  template <class Scores>
  static HEEDFUL_DEVICE float lane_max(Scores& scores, int row) {
    // Two independent chains cover the instruction's latency.
    float chains[2] = {scores.at(row, 0), scores.at(row, 1)};
#pragma unroll
    for (int index = 2; index < Scores::kPerRow; ++index) {
      chains[index % 2] = fmaxf(chains[index % 2], scores.at(row, index));
    }
    return fmaxf(chains[0], chains[1]);
  }

  template <int kColumns>
  static HEEDFUL_DEVICE float sum_halves(const OperandA<kColumns>& probs, int row) {
    const auto of_step = [&](int step) {
      return arch::add_halves(probs.steps[step][row], probs.steps[step][row + kLaneRows]);
    };
    uint32_t sums = of_step(0);
#pragma unroll
    for (int step = 1; step < probs.kSteps; ++step) sums = arch::add_halves(sums, of_step(step));
    const float2 pair = arch::unpack<DType::kFloat16>(sums);
    return pair.x + pair.y;
  }

  HEEDFUL_DEVICE bool outgrows(float score, int row, float to_log2) const {
    return (score - row_max_[row]) * to_log2 > Rows::kHeadroomLog2;
  }

  static HEEDFUL_DEVICE bool is_huge(float offset) { return fabsf(offset) > kHugeLog2; }

  template <class Scores>
  HEEDFUL_DEVICE void raise_row_max(Scores& scores, const float (&lane_largest)[Rows::kRows],
                                    float (&offset)[Rows::kRows], float to_log2) {
    float shift[Rows::kRows];
#pragma unroll
    for (int row = 0; row < Rows::kRows; ++row) {
      const float largest = Rows::max(lane_largest[row]);
      const bool raises = outgrows(largest, row, to_log2);
      correction[row] = raises ? arch::exp2((row_max_[row] - largest) * to_log2) : 1.0F;
      row_sum_[row] *= correction[row];
      if (raises) row_max_[row] = largest;
      offset[row] = row_max_[row] * to_log2;
      // A huge offset's rounding error alone could overflow P, so such a row subtracts before it scales.
      const bool huge = is_huge(offset[row]);
      shift[row] = huge && row_max_[row] != -core::kInfinity ? row_max_[row] : 0.0F;
      if (huge) offset[row] = 0.0F;
    }
    if (__any_sync(arch::kAllLanes, shift[0] != 0.0F || shift[Rows::kRows - 1] != 0.0F)) {
      scores.each([&](float& score, int row) { score -= shift[row]; });
    }
  }

  float row_max_[Rows::kRows];
  float row_sum_[Rows::kRows];  // of this lane's columns alone
};

using OnlineSoftmax = SoftmaxOver<RowsOfQuads>;

}  // namespace heedful::tile
