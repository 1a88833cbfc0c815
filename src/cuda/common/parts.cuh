// Writing and merging the parts of a split block, in the workspace.
#pragma once

#include "cuda/common/decode_item.cuh"
#include "cuda/common/merge_parts.hpp"
#include "cuda/common/narrow_part.cuh"

namespace heedful::gpu {

// `unit` is that of a narrow part's sums.
HEEDFUL_DEVICE void store_part_state(float* part_row, core::SoftmaxState state, float unit = 0.0F) {
  reinterpret_cast<float4*>(part_row)[0] = {state.reference, state.sum, unit, 0.0F};
  reinterpret_cast<float4*>(part_row)[1] = {};
}

struct RowsOfPart {
  int first;  // of a warp
  int live;   // of the item
};

// For kShares warps that have the same rows, and each a share of the channels. They meet by sync(), and `largest` is
// shared memory. part_row_of takes a row of the item, and state_of one of the lane.
template <int kShares, int kRows, int kFragments, int kColumns, class PartRowOf, class StateOf, class Sync>
HEEDFUL_DEVICE void store_narrow_part(tile::Fragment<kColumns> (&sums)[kFragments], float (&largest)[kShares][kRows],
                                      int share, RowsOfPart rows, PartRowOf part_row_of, StateOf state_of, Sync sync) {
#pragma unroll
  for (int row = 0; row < tile::kLaneRows; ++row) {
    const float own = largest_sum(sums, row);
    if (tile::quad_lane() == 0) largest[share][rows.first + tile::row_in_warp(row)] = own;
  }
  __syncwarp();
  sync();
#pragma unroll
  for (int row = 0; row < tile::kLaneRows; ++row) {
    const int index = rows.first + tile::row_in_warp(row);
    if (index >= rows.live) continue;
    float size = largest[0][index];
#pragma unroll
    for (int other = 1; other < kShares; ++other) size = fmaxf(size, largest[other][index]);
    const float unit = narrow_unit(size);
    float* const part_row = part_row_of(index);
    auto* const channels = reinterpret_cast<uint16_t*>(part_row + plan::kLineFloats) + (share * kFragments * kColumns);
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      store_narrow(channels + (fragment * kColumns), sums[fragment], row, unit);
    }
    if (share == row && tile::quad_lane() == 0) store_part_state(part_row, state_of(row), unit);
  }
  __syncwarp();
  sync();
}

// One row of what a warp has summed, in shared memory.
template <int kChannels>
struct WarpResult {
  core::SoftmaxState state;
  alignas(16) float sums[kChannels];
};

struct GroupOfRow {
  int row;
  int group;
};

// Merges the WarpResults result_of(0) .. result_of(count - 1), which are over different keys, into the output or the
// item's part.
template <class ResultOf>
HEEDFUL_DEVICE void finish_group(const DecodeCall& call, const DecodeItem& item, int32_t slot, GroupOfRow at, int count,
                                 ResultOf result_of, bool spoiled) {
  constexpr int kWarpGroups = sizeof(result_of(0).sums) / sizeof(float4);
  const int32_t dim_v = call.problem.shape.dim_v;
  const int channel = at.group * tile::kGroupChannels;
  if (channel >= (item.part.is_whole() ? dim_v : core::round_up(dim_v, plan::kSectorFloats))) return;
  core::SoftmaxState state;
  tile::GroupSums sums;
#pragma unroll 4
  for (int index = 0; index < count; ++index)
    state.reference = fmaxf(state.reference, result_of(index).state.reference);
#pragma unroll 4
  for (int index = 0; index < count; ++index) {
    const auto& result = result_of(index);
    const float weight = core::relative_weight(result.state.reference, state.reference);
    state.sum += result.state.sum * weight;
    sums.add_weighted(reinterpret_cast<const float4*>(result.sums)[at.group % kWarpGroups], weight);
  }
  if (spoiled) state.sum = core::kNaN;
  if (item.part.is_whole()) {
    tile::RowOutput(call.problem, item.work, rows_from(call, 0).at(item.work, at.row), state).store(sums, at.group);
  } else {
    float* const part_row = call.part_row(slot, at.row);
    if (at.group == 0) store_part_state(part_row, state);
    tile::store_run<tile::kGroupChannels>(part_row + plan::kLineFloats + channel, core::DType::kFloat32, sums.values);
  }
}

// Eight lanes with this many loads each take a part from every multiprocessor.
inline constexpr int kUsualMergeLoads = 17;

// Merges a block's parts into the output. A warp takes a span of one row: kLanes lanes side by side, with kLaneGroups
// groups of channels each. If that leaves lanes over, they take the parts in turn. A lane has kLoads in flight.
template <int kLanes, int kLaneGroups, bool kNarrow = false, int kLoads = kUsualMergeLoads>
class PartMerger {
 public:
  static constexpr int kSpanGroups = kLanes * kLaneGroups;
  static constexpr int kPartLanes = arch::kWarpThreads / kLanes;
  static constexpr int kSteps = kLoads / kLaneGroups;
  static constexpr int kRoundParts = kSteps * kPartLanes;

  HEEDFUL_DEVICE PartMerger(const DecodeCall& call, const core::WorkItem& item, const plan::Meeting& meeting)
      : call_(call),
        item_(item),
        meeting_(meeting),
        groups_(
            core::ceil_div(core::round_up(call.problem.shape.dim_v, kNarrow ? kNarrowRun : 1), tile::kGroupChannels)) {}

  // `warps` share out the spans.
  HEEDFUL_DEVICE void run(core::Share warps) const {
    // Rounded up to a power of two, to spare a division.
    const int log_spans = 32 - __clz((groups_ - 1) / kSpanGroups);
    const int spans = arch::uniform(count_live_rows(item_, call_.cut.packing)) << log_spans;
#pragma unroll 1
    for (int span = warps.index; span < spans; span += warps.count) {
      const int row = span >> log_spans;
      merge(row, ((span - (row << log_spans)) * kSpanGroups) + (arch::lane() % kLanes));
    }
  }

 private:
  using State = std::conditional_t<kNarrow, float4, float2>;
  using Group = std::conditional_t<kNarrow, float2, float4>;
  static constexpr int kLaneStates = core::ceil_div(kRoundParts, arch::kWarpThreads);

  static HEEDFUL_DEVICE float4 widen(Group group) {
    if constexpr (kNarrow) {
      return widen_group(group);
    } else {
      return group;
    }
  }

  // Calls read(step, the part's row, whether it exists) for parts `own`, `own` + kStride and so on of a round.
  template <int kCount, int kStride, class Read>
  HEEDFUL_DEVICE void read_parts(int row, int first, int own, Read read) const {
    // Through a shuffle, or each step's offset would be kept in two registers.
    const int64_t stride = arch::uniform(call_.slot_floats()) * int64_t{kStride};
    const int left = min(meeting_.parts - first, kRoundParts) - own;
    const float* later = call_.part_row(meeting_.later_slots + first + own, row);
    read(0, call_.part_row(meeting_.slot(first + own), row), left > 0);
#pragma unroll
    for (int step = 1; step < kCount; ++step) read(step, later += stride, step * kStride < left);
  }

  HEEDFUL_DEVICE void merge(int row, int first_group) const {
    tile::GroupSums merged[kLaneGroups];
    float reference = -core::kInfinity;
    float total = 0.0F;  // of this lane's parts
#pragma unroll 1
    for (int first = 0; first < meeting_.parts; first += kRoundParts) {
      State states[kLaneStates];
      Group values[kSteps][kLaneGroups];
      // Everything waits for the states, so with those last, all loads travel together.
      read_parts<kSteps, kPartLanes>(
          row, first, arch::lane() / kLanes, [&](int step, const float* part_row, bool exists) {
            const Group* const sums = reinterpret_cast<const Group*>(part_row + plan::kLineFloats) + first_group;
#pragma unroll
            for (int index = 0; index < kLaneGroups; ++index) {
              const bool reads = exists && first_group + (index * kLanes) < groups_;
              values[step][index] = reads ? arch::load_in_order(sums + (index * kLanes)) : Group{};
            }
          });
      read_parts<kLaneStates, arch::kWarpThreads>(
          row, first, arch::lane(), [&](int step, const float* part_row, bool exists) {
            states[step] =
                exists ? arch::load_in_order(reinterpret_cast<const State*>(part_row)) : State{-core::kInfinity};
          });

      float largest = reference;
#pragma unroll
      for (const State state : states) largest = fmaxf(largest, state.x);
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
        if constexpr (kNarrow) weights[index] *= states[index].z;
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const float weight = __shfl_sync(arch::kAllLanes, weights[step * kPartLanes / arch::kWarpThreads],
                                         (step * kPartLanes) + (arch::lane() / kLanes));
#pragma unroll
        for (int index = 0; index < kLaneGroups; ++index)
          merged[index].add_weighted(widen(values[step][index]), weight);
      }
    }

    const tile::RowOutput output(call_.problem, item_, rows_from(call_, 0).at(item_, row),
                                 {reference, arch::sum_over_lanes<1>(total)});
#pragma unroll
    for (int index = 0; index < kLaneGroups; ++index) {
#pragma unroll
      for (float& sum : merged[index].values) sum = arch::sum_over_lanes<kLanes>(sum);
      int group = first_group + (index * kLanes);
      if constexpr (kNarrow) put_in_order(merged[index], group);
      if (arch::lane() < kLanes) output.store(merged[index], group);
    }
  }

  const DecodeCall& call_;
  const core::WorkItem& item_;
  const plan::Meeting meeting_;
  const int groups_;
};

// A warp's share of a meeting's spans, where each of the `workers` has `warps`.
HEEDFUL_DEVICE core::Share share_of_warp(core::Share workers, core::Share warps) {
  const int32_t count = arch::uniform(workers.count);
  return {(warps.index * count) + arch::uniform(workers.index), warps.count * count};
}

// Calls use<Merger>(), with the widest span that takes its parts in one round of loads.
template <bool kNarrow, class Use>
HEEDFUL_DEVICE auto with_merger_of(int32_t parts, Use use) {
  using Rows = PartMerger<arch::kWarpThreads, 4, kNarrow>;
  using Quarters = PartMerger<arch::kWarpThreads, 1, kNarrow>;
  using Lines = PartMerger<8, 1, kNarrow>;
  if (parts <= Rows::kRoundParts) return use.template operator()<Rows>();
  if (parts <= Quarters::kRoundParts) return use.template operator()<Quarters>();
  if (parts <= Lines::kRoundParts) return use.template operator()<Lines>();
  // Narrow groups take half of the registers.
  return use.template
  operator()<std::conditional_t<kNarrow, PartMerger<8, 1, true, 2 * kUsualMergeLoads>, PartMerger<4, 1>>>();
}

template <int kChannels, bool kNarrow>
HEEDFUL_DEVICE int most_row_spans(int32_t parts) {
  return with_merger_of<kNarrow>(
      parts, [&]<class Merger>() { return core::ceil_div(kChannels / tile::kGroupChannels, Merger::kSpanGroups); });
}

template <bool kNarrow>
HEEDFUL_DEVICE void merge_share(const DecodeCall& call, const ListedPart& listed, core::Share share) {
  // Through shuffles, into uniform registers: the loads in flight need all the others.
  const plan::Meeting& given = listed.meeting;
  const plan::Meeting meeting{arch::uniform(given.parts), 0, 0, arch::uniform(given.first_slot),
                              arch::uniform(given.later_slots)};
  with_merger_of<kNarrow>(meeting.parts, [&]<class Merger>() { Merger(call, listed.work, meeting).run(share); });
}

}  // namespace heedful::gpu
