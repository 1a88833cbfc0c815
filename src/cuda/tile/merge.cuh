// Merging attention over disjoint keys, a few channels of one row to a thread.
#pragma once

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

inline constexpr int kGroupChannels = 4;

// One group of a row that is stored as groups of floats: first its state, then its sums.
struct MergedGroup : MergedRun<kGroupChannels> {
  // Adds the rows row_of(0) .. row_of(count - 1), at most kMost. Its loads and exponentials all overlap.
  template <int kMost, class RowOf>
  HEEDFUL_DEVICE void add_parts(int count, int group, RowOf row_of) {
    core::SoftmaxState states[kMost];
    float4 values[kMost] = {};
    float largest = -core::kInfinity;
#pragma unroll
    for (int part = 0; part < kMost; ++part) {
      const auto* const row = reinterpret_cast<const float4*>(row_of(part));
      if (part < count) {
        states[part] = *static_cast<const core::SoftmaxState*>(__builtin_assume_aligned(row, sizeof(float4)));
        values[part] = row[1 + group];
      }
    }
#pragma unroll
    for (int part = 0; part < kMost; ++part) largest = fmaxf(largest, states[part].reference);
    float total = 0.0F;
    float totals[kGroupChannels] = {};
#pragma unroll
    for (int part = 0; part < kMost; ++part) {
      const float weight = core::relative_weight(states[part].reference, largest);
      total += states[part].sum * weight;
      totals[0] += values[part].x * weight;
      totals[1] += values[part].y * weight;
      totals[2] += values[part].z * weight;
      totals[3] += values[part].w * weight;
    }
    add({largest, total}, totals);
  }

  HEEDFUL_DEVICE void store_part(float* row, int group) const {
    if (group == 0) *reinterpret_cast<float2*>(row) = {state.reference, state.sum};
    store_run<kGroupChannels>(row + ((1 + group) * kGroupChannels), DType::kFloat32, sums);
  }

  HEEDFUL_DEVICE void store_output(const core::Problem& problem, const core::WorkItem& item, const Row& row,
                                   int group) const {
    const core::RowResult result = finish_row(state, problem, item, row);
    const float factor = result.factor * output_scale(problem.scales, item);
    if (problem.lse && group == 0) store_lse(result.lse, problem, item, row);
    void* const channels = problem.out.row(item.rows.outer, row.out_token, row.head);
    arch::with_float_type(problem.out.dtype, [&]<DType kType>() {
#pragma unroll
      for (int index = 0; index < kGroupChannels; ++index) {
        const int channel = (group * kGroupChannels) + index;
        if (channel < problem.shape.dim_v) arch::store_float(channels, kType, channel, sums[index] * factor);
      }
    });
  }
};

}  // namespace heedful::tile
