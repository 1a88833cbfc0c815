// How a row's softmax ends, and how softmaxes over disjoint keys combine.
#pragma once

#include <cmath>

#include "core/problem.hpp"

namespace heedful::core {

// Whether a softmax may take unscaled scores and apply this scale inside its exponential. That keeps their order and
// keeps hidden ones at -inf only for a positive scale that stays a normal float.
HEEDFUL_RULE bool can_be_softmax_unit(float scale) { return scale > 0x1p-100F && scale < 0x1p100F; }

// The sum of exp(score) over some keys, as `sum` x exp(`reference`). With no keys, `sum` is 0.
struct SoftmaxState {
  float reference = -kInfinity;
  float sum = 0.0F;
};

// exp(reference - largest), where -inf minus -inf gives 0.
HEEDFUL_RULE float relative_weight(float reference, float largest) {
  return reference == -kInfinity ? 0.0F : expf(reference - largest);
}

// The LSE of a state that is to be merged. FlashAttention-2 and FlashMLA mark an empty row with +inf.
HEEDFUL_RULE float mergeable_lse(float lse) { return lse == kInfinity ? -kInfinity : lse; }

// What puts two sums of weighted values against one reference.
struct MergeWeights {
  float own;
  float other;

  HEEDFUL_RULE float add(float own_sum, float other_sum) const { return (own_sum * own) + (other_sum * other); }
};

HEEDFUL_RULE MergeWeights merge_into(SoftmaxState& state, SoftmaxState other) {
  const float largest = fmaxf(state.reference, other.reference);
  const MergeWeights weights{relative_weight(state.reference, largest), relative_weight(other.reference, largest)};
  state = {largest, weights.add(state.sum, other.sum)};
  return weights;
}

struct RowResult {
  float factor;  // turns the sum of exp(score - reference) x value into the output
  float lse;
};

// `sink_logit` is -inf where there is none. A NaN sum gives a NaN result.
HEEDFUL_RULE RowResult finish_row(SoftmaxState state, float sink_logit) {
  if (state.sum == 0.0F) return {0.0F, sink_logit};
  if (sink_logit == -kInfinity) return {1.0F / state.sum, state.reference + logf(state.sum)};
  const float largest = fmaxf(state.reference, sink_logit);
  const float keys_weight = relative_weight(state.reference, largest);
  const float total = (state.sum * keys_weight) + relative_weight(sink_logit, largest);
  return {keys_weight / total, largest + logf(total)};
}

}  // namespace heedful::core
