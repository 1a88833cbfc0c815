// The score terms, which come between QK and the softmax: scale, softcap, ALiBi, bias and mask tensors. Each is one
// branch per tile, taken by all lanes or none. Causal, window, sink and chunk rules are in edge_mask.cuh.
#pragma once

#include "core/score_options.hpp"
#include "cuda/tile/score_tensors.cuh"

namespace heedful::tile {

// The softcap multiplies the error of the hardware's tanh. So caps larger than models use get a slower method: a
// polynomial for small arguments (relative error under 1e-6), and the exponential for the rest.
template <int kColumns>
HEEDFUL_DEVICE void take_tanh(Fragment<kColumns>& scores, float factor, float cap) {
  constexpr float kMaxQuickCap = 64.0F;
  constexpr float kPolynomialLimit = 0.5F;
  if (arch::kTanhIsClose && cap <= kMaxQuickCap) return scores.each([&](float& x, int) { x = arch::tanh(x * factor); });
  scores.each([&](float& x, int) {
    x *= factor;
    const float square = x * x;
    const float by_polynomial =
        x * fmaf(fmaf(fmaf(-0.04478926F, square, 0.13206709F), square, -0.33328264F), square, 1.0F);
    const float by_exponential = fmaf(arch::reciprocal(1.0F + arch::exp2(x * (2 * core::kLog2E))), -2.0F, 1.0F);
    x = fabsf(x) <= kPolynomialLimit ? by_polynomial : by_exponential;
  });
}

// How an item's scores are scaled. Where nothing is added to them, the last factor (the scale, or the softcap) becomes
// `softmax_scale`, which the softmax's own multiply-add applies for free.
struct ScoreScale {
  float softmax_scale;
  float factor;       // applied before the softmax
  float tanh_factor;  // applied inside a softcap's tanh

  static HEEDFUL_DEVICE ScoreScale of(const core::Problem& problem, const core::WorkItem& item) {
    // An item with no keys may belong to no sequence, so it must not read the scales.
    if (item.len_k == 0) return {1.0F, 1.0F, 1.0F};
    const core::Scoring& scoring = problem.scoring;
    const float scale = scoring.scale * problem.scales.q.at(item.sequence, item.kv_head) *
                        problem.scales.k.at(item.sequence, item.kv_head);
    const float last = scoring.softcap != 0.0F ? scoring.softcap : scale;
    if (core::can_be_softmax_scale(last) && !core::ScoreOptions::of(problem).adds_terms)
      return {last, 1.0F, scale / last};
    return {1.0F, last, scale / last};
  }
};

template <int kColumns>
HEEDFUL_DEVICE void apply_factor(Fragment<kColumns>& scores, float factor) {
  if (factor != 1.0F) scores.each([&](float& score, int) { score *= factor; });
}

// The ALiBi slopes and query positions of this lane's rows of an item.
class Alibi {
 public:
  HEEDFUL_DEVICE void load(const core::Matrix<float>& slopes, const core::WorkItem& item, const WarpRows& rows) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      slopes_[row] = 0.0F;
      positions_[row] = 0;
      if (!slopes || item.len_k == 0) continue;
      const Row at = rows.of_lane(item, row);
      slopes_[row] = slopes.at(item.sequence, at.head);
      positions_[row] = at.position;
    }
  }

  template <int kColumns>
  HEEDFUL_DEVICE void subtract_from(Fragment<kColumns>& scores, const core::KeyTile& tile) const {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const auto distance = static_cast<float>(int64_t{positions_[row]} - tile.first_key - lane_column());
      scores.each_in_row(row, [&](float& score, int column) {
        score = fmaf(fabsf(distance - static_cast<float>(column)), -slopes_[row], score);
      });
    }
  }

 private:
  float slopes_[kLaneRows];
  int32_t positions_[kLaneRows];
};

// What a kernel already knows of a tile's tensors, and so need not read.
struct KnownTerms {
  float bias = core::kNaN;  // its one value
  bool mask_shows_all = false;
};

template <int kColumns>
HEEDFUL_DEVICE void apply_score_terms(Fragment<kColumns>& scores, const ScoreScale& scale, const Alibi& alibi,
                                      const core::Scoring& scoring, const WarpRows& rows, const core::WorkItem& item,
                                      const core::KeyTile& tile, KnownTerms known = {}) {
  if (scoring.softcap != 0.0F) take_tanh(scores, scale.tanh_factor, scoring.softcap);
  apply_factor(scores, scale.factor);
  if (scoring.alibi_slopes) alibi.subtract_from(scores, tile);
  if (!(scoring.bias || scoring.mask || scoring.tree_mask) || tile.keys.size() == 0) return;
  if (isnan(known.bias)) {
    if (scoring.bias) add_bias(scores, scoring.bias, rows, item, tile);
  } else if (known.bias != 0.0F) {
    scores.each([&](float& score, int) { score += known.bias; });
  }

  // This is a loop so that the mask and the tree mask share one copy of the code.
  const int32_t first_tree_key = item.len_k - item.len_q;
  const bool overlaps_tree = scoring.tree_mask && tile_column<kColumns>(first_tree_key, tile) < kColumns;
#pragma unroll 1
  for (int tree = scoring.mask && !known.mask_shows_all ? 0 : 1; tree < (overlaps_tree ? 2 : 1); ++tree) {
    hide_masked(scores, tree != 0 ? scoring.tree_mask : scoring.mask, tree != 0 ? first_tree_key : 0, rows, item, tile);
  }
}

}  // namespace heedful::tile
