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

// A row's result over some keys, in memory.
struct PartRow {
  const float* state;
  const float* sums;
};

// Four channels of a row.
struct MergedGroup : MergedRun<kGroupChannels> {
  // Adds the rows row_of(0) .. row_of(count - 1), from 1 to kMost. Past the last it reads that again, since loads
  // behind branches would not overlap.
  template <int kMost, class RowOf>
  HEEDFUL_DEVICE void add_parts(int count, int group, RowOf row_of) {
    core::SoftmaxState states[kMost];
    float4 values[kMost];
    float largest = -core::kInfinity;
#pragma unroll
    for (int part = 0; part < kMost; ++part) {
      const PartRow row = row_of(min(part, count - 1));
      const float2 both = *reinterpret_cast<const float2*>(row.state);
      states[part] = {part < count ? both.x : -core::kInfinity, both.y};
      values[part] = reinterpret_cast<const float4*>(row.sums)[group];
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

  HEEDFUL_DEVICE void store_output(const core::Problem& problem, const core::WorkItem& item, const Row& row,
                                   int group) const {
    const core::RowResult result = finish_row(state, problem, item, row);
    const float factor = result.factor * output_scale(problem.scales, item);
    if (problem.lse && group == 0) store_lse(result.lse, problem, item, row);
    void* const channels = problem.out.row(item.rows.outer, row.out_token, row.head);
    const int first = group * kGroupChannels;
    arch::with_float_type(problem.out.dtype, [&]<DType kType>() {
      using Run = StoredRun<kType, kGroupChannels>;
      const float values[] = {sums[0] * factor, sums[1] * factor, sums[2] * factor, sums[3] * factor};
      if (reinterpret_cast<uintptr_t>(channels) % sizeof(Run) == 0 && first + kGroupChannels <= problem.shape.dim_v) {
        static_cast<Run*>(channels)[group] = Run::of(values);
        return;
      }
#pragma unroll
      for (int index = 0; index < kGroupChannels; ++index) {
        if (first + index < problem.shape.dim_v) arch::store_float(channels, kType, first + index, values[index]);
      }
    });
  }
};

}  // namespace heedful::tile
