// A thread's running totals over the segments of a long item. plan/segments.hpp says why there are segments.
#pragma once

#include "core/softmax_state.hpp"
#include "cuda/tile/fragment.cuh"
#include "plan/segments.hpp"

namespace heedful::tile {

// Older GPUs get shorter segments: Hopper's tensor cores truncate once for 16 products, Ampere's for 8, Turing's for 4.
inline constexpr int kSegmentKeys = plan::kSegmentKeys * arch::kProductsPerAddition / 16;

// The totals live in local memory, so they cost no register and no workspace, and a short item never touches them.
// Keep this apart from other variables: an object that held it would go to local memory as a whole.
template <int kValues, int kRows = kLaneRows>
class SegmentTotals {
 public:
  struct Weights {
    core::MergeWeights of_row[kRows];
    bool is_first;
  };

  // Merges a segment's softmax states into the totals, and leaves the totals in `states`.
  HEEDFUL_DEVICE Weights add_states(core::SoftmaxState (&states)[kRows], bool is_first) {
    Weights weights{{}, is_first};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      core::SoftmaxState& total = states_[arch::opaque_zero() + row];
      weights.of_row[row] = core::merge_into(states[row], is_first ? core::SoftmaxState{} : total);
      total = states[row];
    }
    return weights;
  }

  // Does the same for the accumulator's values from `first` on. Rows alternate by pairs, as in a Fragment.
  template <int kCount>
  HEEDFUL_DEVICE void add_values(float (&values)[kCount], const Weights& weights, int first = 0) {
    float4* const totals = values_ + arch::opaque_zero() + (first / 4);
    const core::MergeWeights first_row = weights.of_row[0];
    const core::MergeWeights last_row = weights.of_row[kRows - 1];
#pragma unroll
    for (int index = 0; index < kCount / 4; ++index) {
      const float4 earlier = weights.is_first ? float4{} : totals[index];
      float* const own = values + (4 * index);
      // In this order no FMA can start before its load. Otherwise ptxas would start them all at once, and spill.
      own[0] = fmaf(own[0], first_row.own, earlier.x * first_row.other);
      own[1] = fmaf(own[1], first_row.own, earlier.y * first_row.other);
      own[2] = fmaf(own[2], last_row.own, earlier.z * last_row.other);
      own[3] = fmaf(own[3], last_row.own, earlier.w * last_row.other);
      totals[index] = {own[0], own[1], own[2], own[3]};
    }
  }

  template <int kCount>
  HEEDFUL_DEVICE void add(core::SoftmaxState (&states)[kRows], float (&values)[kCount], bool is_first) {
    add_values(values, add_states(states, is_first));
  }

  // The union keeps the states' constructors from writing local memory.
  HEEDFUL_DEVICE SegmentTotals() {}

 private:
  union {
    core::SoftmaxState states_[kRows];
  };
  float4 values_[core::max(kValues / 4, 1)];
};

}  // namespace heedful::tile
