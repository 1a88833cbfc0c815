// The online softmax's state: how two states over disjoint keys merge, and how a row's final state gives its output.
#pragma once

#include <cmath>

#include "core/problem.hpp"

namespace heedful::core {

// Whether a softmax may take unscaled scores and fold this scale into its exponential. Only a positive scale that stays
// a normal float keeps the scores' order and keeps masked ones at -inf.
HEEDFUL_RULE bool can_be_softmax_scale(float scale) { return scale > 0x1p-100F && scale < 0x1p100F; }

// The sum of exp(score) over some keys, as `row_sum` x exp(`row_max`). With no keys, `row_sum` is 0.
struct SoftmaxState {
  float row_max = -kInfinity;
  float row_sum = 0.0F;
};

// Returns exp(row_max - largest), or 0 for a `row_max` of -inf, even if `largest` is -inf too.
HEEDFUL_RULE float relative_weight(float row_max, float largest) {
  return row_max == -kInfinity ? 0.0F : expf(row_max - largest);
}

// The LSE of a state that is to be merged. FlashAttention-2 and FlashMLA mark an empty row with +inf.
HEEDFUL_RULE float mergeable_lse(float lse) { return lse == kInfinity ? -kInfinity : lse; }

// The factors that rescale two accumulators to a common row_max.
struct MergeWeights {
  float own;
  float other;

  HEEDFUL_RULE float add(float own_acc, float other_acc) const { return (own_acc * own) + (other_acc * other); }
};

HEEDFUL_RULE MergeWeights merge_into(SoftmaxState& state, SoftmaxState other) {
  const float largest = fmaxf(state.row_max, other.row_max);
  const MergeWeights weights{relative_weight(state.row_max, largest), relative_weight(other.row_max, largest)};
  state = {largest, weights.add(state.row_sum, other.row_sum)};
  return weights;
}

struct RowResult {
  float factor;  // multiplies the accumulator to give the output
  float lse;
};

// `sink_logit` is -inf where there is none. A NaN row_sum gives a NaN result.
HEEDFUL_RULE RowResult finish_row(SoftmaxState state, float sink_logit) {
  if (state.row_sum == 0.0F) return {0.0F, sink_logit};
  if (sink_logit == -kInfinity) return {1.0F / state.row_sum, state.row_max + logf(state.row_sum)};
  const float largest = fmaxf(state.row_max, sink_logit);
  const float keys_weight = relative_weight(state.row_max, largest);
  const float total = (state.row_sum * keys_weight) + relative_weight(sink_logit, largest);
  return {keys_weight / total, largest + logf(total)};
}

}  // namespace heedful::core
