// Merging attention over disjoint keys, a few channels of one row to a thread.
#pragma once

#include "cuda/common/parts.hpp"
#include "cuda/tile/channels.cuh"
#include "cuda/tile/output.cuh"

namespace heedful::tile {

template <int kChannels>
struct MergedRun {
  core::SoftmaxState state;
  float sums[kChannels] = {};

  HEEDFUL_DEVICE void add(core::SoftmaxState other, const float (&other_sums)[kChannels]) {
    const float largest = fmaxf(state.reference, other.reference);
    const float own_weight = core::relative_weight(state.reference, largest);
    const float other_weight = core::relative_weight(other.reference, largest);
    state = {largest, (state.sum * own_weight) + (other.sum * other_weight)};
#pragma unroll
    for (int index = 0; index < kChannels; ++index) {
      sums[index] = (sums[index] * own_weight) + (other_sums[index] * other_weight);
    }
  }
};

// One group of a part's row (parts.hpp).
struct MergedGroup : MergedRun<gpu::kGroupChannels> {
  HEEDFUL_DEVICE void add_part(const float* row, int group) {
    const float2 other = *reinterpret_cast<const float2*>(row);
    float other_sums[gpu::kGroupChannels];
    load_run<gpu::kGroupChannels>(other_sums, row + ((1 + group) * gpu::kGroupChannels), DType::kFloat32);
    add({other.x, other.y}, other_sums);
  }

  HEEDFUL_DEVICE void store_part(float* row, int group) const {
    if (group == 0) *reinterpret_cast<float2*>(row) = {state.reference, state.sum};
    store_run<gpu::kGroupChannels>(row + ((1 + group) * gpu::kGroupChannels), DType::kFloat32, sums);
  }

  HEEDFUL_DEVICE void store_output(const core::Problem& problem, const core::WorkItem& item, const Row& row,
                                   int group) const {
    const float factor = finish_row(state, problem, item, row, group == 0);
    void* const channels = problem.out.row(item.rows.outer, row.out_token, row.head);
    arch::with_float_type(problem.out.dtype, [&]<DType kType>() {
#pragma unroll
      for (int index = 0; index < gpu::kGroupChannels; ++index) {
        const int channel = (group * gpu::kGroupChannels) + index;
        if (channel < problem.shape.dim_v) arch::store_float(channels, kType, channel, sums[index] * factor);
      }
    });
  }
};

}  // namespace heedful::tile
