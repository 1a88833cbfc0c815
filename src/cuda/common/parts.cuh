// Writing and merging the parts of a split block, in the workspace.
#pragma once

#include "cuda/common/decode_item.cuh"

namespace heedful::gpu {

HEEDFUL_DEVICE void store_part_state(float* part_row, core::SoftmaxState state) {
  reinterpret_cast<float4*>(part_row)[0] = {state.reference, state.sum, 0.0F, 0.0F};
  reinterpret_cast<float4*>(part_row)[1] = {};
}

// Merges a block's parts into the output. A warp takes a span of one row: kLanes lanes side by side, with kLaneGroups
// groups of channels each. If that leaves lanes over, they take the parts in turn. The bits depend on kLanes alone.
template <int kLanes, int kLaneGroups>
class PartMerger {
 public:
  HEEDFUL_DEVICE PartMerger(const DecodeCall& call, const core::WorkItem& item, const plan::Meeting& meeting)
      : call_(call),
        item_(item),
        meeting_(meeting),
        groups_(core::ceil_div(call.problem.shape.dim_v, tile::kGroupChannels)) {}

  // `warps` share out the spans.
  HEEDFUL_DEVICE void run(core::Share warps) const {
    // Rounded up to a power of two, to spare a division.
    const int log_spans = 32 - __clz((groups_ - 1) / kSpanGroups);
    const int spans = count_live_rows(item_, call_.cut.packing) << log_spans;
#pragma unroll 1
    for (int span = warps.index; span < spans; span += warps.count) {
      const int row = span >> log_spans;
      merge(row, ((span - (row << log_spans)) * kSpanGroups) + (arch::lane() % kLanes));
    }
  }

 private:
  static constexpr int kSpanGroups = kLanes * kLaneGroups;
  static constexpr int kPartLanes = arch::kWarpThreads / kLanes;
  static constexpr int kSteps = 16 / kLaneGroups;  // 16 loads in flight
  static constexpr int kRoundParts = kSteps * kPartLanes;
  static constexpr int kLaneStates = core::ceil_div(kRoundParts, arch::kWarpThreads);

  HEEDFUL_DEVICE void merge(int row, int first_group) const {
    tile::GroupSums merged[kLaneGroups];
    float reference = -core::kInfinity;
    float total = 0.0F;  // of this lane's parts
#pragma unroll 1
    for (int first = 0; first < meeting_.parts; first += kRoundParts) {
      const int count = min(meeting_.parts - first, kRoundParts);
      float2 states[kLaneStates];
      float4 values[kSteps][kLaneGroups];
#pragma unroll
      for (int index = 0; index < kLaneStates; ++index) {
        const int part = (index * arch::kWarpThreads) + arch::lane();
        states[index] = *reinterpret_cast<const float2*>(part_row(first + min(part, count - 1), row));
        if (part >= count) states[index] = {-core::kInfinity, 0.0F};
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int part = min((step * kPartLanes) + (arch::lane() / kLanes), count - 1);
        const auto* const sums = reinterpret_cast<const float4*>(part_row(first + part, row) + plan::kLineFloats);
#pragma unroll
        for (int index = 0; index < kLaneGroups; ++index)
          values[step][index] = sums[min(first_group + (index * kLanes), groups_ - 1)];
      }

      float largest = reference;
#pragma unroll
      for (const float2 state : states) largest = fmaxf(largest, state.x);
      largest = arch::warp_max(largest);
      const float correction = core::relative_weight(reference, largest);
      reference = largest;
      total *= correction;
#pragma unroll
      for (tile::GroupSums& group : merged) group.scale(correction);
      float weights[kLaneStates];
#pragma unroll
      for (int index = 0; index < kLaneStates; ++index) {
        weights[index] = core::relative_weight(states[index].x, largest);
        total += states[index].y * weights[index];
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const float weight = __shfl_sync(arch::kAllLanes, weights[step * kPartLanes / arch::kWarpThreads],
                                         (step * kPartLanes) + (arch::lane() / kLanes));
#pragma unroll
        for (int index = 0; index < kLaneGroups; ++index) merged[index].add_weighted(values[step][index], weight);
      }
    }

    const tile::RowOutput output(call_.problem, item_, rows_from(call_, 0).at(item_, row),
                                 {reference, arch::sum_over_lanes<1>(total)});
#pragma unroll
    for (int index = 0; index < kLaneGroups; ++index) {
#pragma unroll
      for (float& sum : merged[index].values) sum = arch::sum_over_lanes<kLanes>(sum);
      if (arch::lane() < kLanes) output.store(merged[index], first_group + (index * kLanes));
    }
  }

  HEEDFUL_DEVICE const float* part_row(int part, int row) const { return call_.part_row(meeting_.slot(part), row); }

  const DecodeCall& call_;
  const core::WorkItem& item_;
  const plan::Meeting meeting_;
  const int groups_;
};

}  // namespace heedful::gpu
