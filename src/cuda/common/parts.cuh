// Writing and merging the parts of a split block, in the workspace.
#pragma once

#include "cuda/common/decode_item.cuh"

namespace heedful::gpu {

HEEDFUL_DEVICE void store_part_state(float* part_row, core::SoftmaxState state) {
  reinterpret_cast<float4*>(part_row)[0] = {state.reference, state.sum, 0.0F, 0.0F};
  reinterpret_cast<float4*>(part_row)[1] = {};
}

HEEDFUL_DEVICE int count_groups(const DecodeCall& call) {
  return core::ceil_div(call.problem.shape.dim_v, tile::kGroupChannels);
}

// Merges the block's groups of channels first .. end - 1, counted row by row, into the output. Many parts are dealt out
// to several lanes. How many depends on the parts alone, and so do the result's bits.
HEEDFUL_DEVICE void merge_groups(const DecodeCall& call, const core::WorkItem& item, const plan::Meeting meeting,
                                 int first, int end, core::Share warps) {
  constexpr int kPartsAtOnce = 9;  // with 16 lanes, one from each of an H100's multiprocessors
  const int log_lanes = min(32 - __clz((meeting.parts - 1) / kPartsAtOnce), 4);
  const int warp_groups = arch::kWarpThreads >> log_lanes;
  const int first_part = arch::lane() >> (5 - log_lanes);
  const int groups = count_groups(call);
#pragma unroll 1
  for (first += warps.index * warp_groups; first < end; first += warps.count * warp_groups) {
    const int index = first + (arch::lane() & (warp_groups - 1));
    const int row = min(index, end - 1) / groups;
    const int group = min(index, end - 1) - (row * groups);
    tile::MergedGroup merged;
#pragma unroll 1
    for (int part = first_part; part < meeting.parts; part += kPartsAtOnce << log_lanes) {
      merged.add_parts<kPartsAtOnce>(((meeting.parts - part - 1) >> log_lanes) + 1, group, [&](int step) {
        const float* const part_row = call.part_row(meeting.slot(part + (step << log_lanes)), row);
        return tile::PartRow{part_row, part_row + plan::kSectorFloats};
      });
    }
#pragma unroll 1
    for (int distance = warp_groups; distance < arch::kWarpThreads; distance *= 2) {
      const auto other = [&](float value) { return __shfl_xor_sync(arch::kAllLanes, value, distance); };
      const float sums[] = {other(merged.sums[0]), other(merged.sums[1]), other(merged.sums[2]), other(merged.sums[3])};
      merged.add({other(merged.state.reference), other(merged.state.sum)}, sums);
    }
    if (first_part == 0 && index < end)
      merged.store_output(call.problem, item, rows_from(call, 0).at(item, row), group);
  }
}

}  // namespace heedful::gpu
