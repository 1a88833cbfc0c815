// Writing and merging the parts of a split block, in the workspace.
#pragma once

#include "cuda/common/combine_kernel.hpp"
#include "cuda/common/decode_item.cuh"
#include "cuda/common/fp16_partial.cuh"

namespace heedful::gpu {

// `scale` is that of a narrow part's sums.
HEEDFUL_DEVICE void store_partial_state(float* partial_row, core::SoftmaxState state, float scale = 0.0F) {
  reinterpret_cast<float4*>(partial_row)[0] = {state.row_max, state.row_sum, scale, 0.0F};
  reinterpret_cast<float4*>(partial_row)[1] = {};
}

struct RowsOfPartial {
  int first;  // of a warp
  int live;   // of the item
};

// For kSlices warps that have the same rows, and each a share of the channels. They meet by sync(), and `largest` is
// shared memory. partial_row_of takes a row of the item, and state_of one of the lane.
template <int kSlices, int kRows, int kFragments, int kColumns, class PartialRowOf, class StateOf, class Sync>
HEEDFUL_DEVICE void store_fp16_partial(tile::Fragment<kColumns> (&acc)[kFragments], float (&largest)[kSlices][kRows],
                                       int slice, RowsOfPartial rows, PartialRowOf partial_row_of, StateOf state_of,
                                       Sync sync) {
#pragma unroll
  for (int row = 0; row < tile::kLaneRows; ++row) {
    const float own = acc_absmax(acc, row);
    if (tile::quad_lane() == 0) largest[slice][rows.first + tile::row_in_warp(row)] = own;
  }
  __syncwarp();
  sync();
#pragma unroll
  for (int row = 0; row < tile::kLaneRows; ++row) {
    const int index = rows.first + tile::row_in_warp(row);
    if (index >= rows.live) continue;
    float size = largest[0][index];
#pragma unroll
    for (int other = 1; other < kSlices; ++other) size = fmaxf(size, largest[other][index]);
    const float scale = partial_scale(size);
    float* const partial_row = partial_row_of(index);
    auto* const channels =
        reinterpret_cast<uint16_t*>(partial_row + plan::kLineFloats) + (slice * kFragments * kColumns);
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      store_as_fp16(channels + (fragment * kColumns), acc[fragment], row, scale);
    }
    if (slice == row && tile::quad_lane() == 0) store_partial_state(partial_row, state_of(row), scale);
  }
  __syncwarp();
  sync();
}

// One row of what a warp has summed, in shared memory.
template <int kChannels>
struct WarpResult {
  core::SoftmaxState state;
  alignas(16) float acc[kChannels];
};

struct VecOfRow {
  int row;
  int vec;
};

// Merges the WarpResults result_of(0) .. result_of(count - 1), which are over different keys, into the output or the
// item's part.
template <class ResultOf>
HEEDFUL_DEVICE void finish_vec(const DecodeCall& call, const DecodeItem& item, int32_t partial, VecOfRow at, int count,
                               ResultOf result_of, bool poisoned) {
  constexpr int kWarpVecs = sizeof(result_of(0).acc) / sizeof(float4);
  const int32_t dim_v = call.problem.shape.dim_v;
  const int channel = at.vec * tile::kAccVecChannels;
  if (channel >= (item.split.is_whole() ? dim_v : core::round_up(dim_v, plan::kSectorFloats))) return;
  core::SoftmaxState state;
  tile::AccVec acc;
#pragma unroll 4
  for (int index = 0; index < count; ++index) state.row_max = fmaxf(state.row_max, result_of(index).state.row_max);
#pragma unroll 4
  for (int index = 0; index < count; ++index) {
    const auto& result = result_of(index);
    const float weight = core::relative_weight(result.state.row_max, state.row_max);
    state.row_sum += result.state.row_sum * weight;
    acc.add_weighted(reinterpret_cast<const float4*>(result.acc)[at.vec % kWarpVecs], weight);
  }
  if (poisoned) state.row_sum = core::kNaN;
  if (item.split.is_whole()) {
    tile::RowOutput(call.problem, item.work, rows_from(call, 0).at(item.work, at.row), state).store(acc, at.vec);
  } else {
    float* const partial_row = call.partial_row(partial, at.row);
    if (at.vec == 0) store_partial_state(partial_row, state);
    tile::store_vec<tile::kAccVecChannels>(partial_row + plan::kLineFloats + channel, core::DType::kFloat32,
                                           acc.values);
  }
}

// Eight lanes with this many loads each take a part from every SM.
inline constexpr int kUsualCombineLoads = 17;

// Merges a block's parts into the output. A warp takes a span of one row: kLanes lanes side by side, with kLaneVecs
// groups of channels each. If that leaves lanes over, they take the parts in turn. A lane has kLoads in flight.
template <int kLanes, int kLaneVecs, bool kFp16 = false, int kLoads = kUsualCombineLoads>
class Combiner {
 public:
  static constexpr int kSpanVecs = kLanes * kLaneVecs;
  static constexpr int kSplitLanes = arch::kWarpThreads / kLanes;
  static constexpr int kSteps = kLoads / kLaneVecs;
  static constexpr int kRoundSplits = kSteps * kSplitLanes;

  HEEDFUL_DEVICE Combiner(const DecodeCall& call, const core::WorkItem& item, const plan::SplitGroup& split_group)
      : call_(call),
        item_(item),
        split_group_(split_group),
        vecs_(core::ceil_div(core::round_up(call.problem.shape.dim_v, kFp16 ? kFp16VecChannels : 1),
                             tile::kAccVecChannels)) {}

  // `warps` share out the spans.
  HEEDFUL_DEVICE void run(core::Slice warps) const {
    // Rounded up to a power of two, to spare a division.
    const int log_spans = 32 - __clz((vecs_ - 1) / kSpanVecs);
    const int spans = arch::uniform(count_live_rows(item_, call_.schedule.packing)) << log_spans;
#pragma unroll 1
    for (int span = warps.index; span < spans; span += warps.count) {
      const int row = span >> log_spans;
      combine(row, ((span - (row << log_spans)) * kSpanVecs) + (arch::lane() % kLanes));
    }
  }

 private:
  using State = std::conditional_t<kFp16, float4, float2>;
  using Vec = std::conditional_t<kFp16, float2, float4>;
  static constexpr int kLaneStates = core::ceil_div(kRoundSplits, arch::kWarpThreads);

  static HEEDFUL_DEVICE float4 convert(Vec vec) {
    if constexpr (kFp16) {
      return convert_vec(vec);
    } else {
      return vec;
    }
  }

  // Calls read(step, the part's row, whether it exists) for parts `own`, `own` + kStride and so on of a round.
  template <int kCount, int kStride, class Read>
  HEEDFUL_DEVICE void read_partials(int row, int first, int own, Read read) const {
    // Through a shuffle, or each step's offset would be kept in two registers.
    const int64_t stride = arch::uniform(call_.partial_floats()) * int64_t{kStride};
    const int left = min(split_group_.splits - first, kRoundSplits) - own;
    const float* later = call_.partial_row(split_group_.later_partials + first + own, row);
    read(0, call_.partial_row(split_group_.partial(first + own), row), left > 0);
#pragma unroll
    for (int step = 1; step < kCount; ++step) read(step, later += stride, step * kStride < left);
  }

  HEEDFUL_DEVICE void combine(int row, int first_vec) const {
    tile::AccVec merged[kLaneVecs];
    float row_max = -core::kInfinity;
    float total = 0.0F;  // of this lane's parts
#pragma unroll 1
    for (int first = 0; first < split_group_.splits; first += kRoundSplits) {
      State states[kLaneStates];
      Vec values[kSteps][kLaneVecs];
      // Everything waits for the states, so with those last, all loads travel together.
      read_partials<kSteps, kSplitLanes>(
          row, first, arch::lane() / kLanes, [&](int step, const float* partial_row, bool exists) {
            const Vec* const acc = reinterpret_cast<const Vec*>(partial_row + plan::kLineFloats) + first_vec;
#pragma unroll
            for (int index = 0; index < kLaneVecs; ++index) {
              const bool reads = exists && first_vec + (index * kLanes) < vecs_;
              values[step][index] = reads ? arch::load_in_order(acc + (index * kLanes)) : Vec{};
            }
          });
      read_partials<kLaneStates, arch::kWarpThreads>(
          row, first, arch::lane(), [&](int step, const float* partial_row, bool exists) {
            states[step] =
                exists ? arch::load_in_order(reinterpret_cast<const State*>(partial_row)) : State{-core::kInfinity};
          });

      float largest = row_max;
#pragma unroll
      for (const State state : states) largest = fmaxf(largest, state.x);
      largest = arch::warp_max(largest);
      const float correction = core::relative_weight(row_max, largest);
      row_max = largest;
      total *= correction;
#pragma unroll
      for (tile::AccVec& vec : merged) vec.scale(correction);
      float weights[kLaneStates];
#pragma unroll
      for (int index = 0; index < kLaneStates; ++index) {
        weights[index] = core::relative_weight(states[index].x, largest);
        total += states[index].y * weights[index];
        if constexpr (kFp16) weights[index] *= states[index].z;
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const float weight = __shfl_sync(arch::kAllLanes, weights[step * kSplitLanes / arch::kWarpThreads],
                                         (step * kSplitLanes) + (arch::lane() / kLanes));
#pragma unroll
        for (int index = 0; index < kLaneVecs; ++index)
          merged[index].add_weighted(convert(values[step][index]), weight);
      }
    }

    const tile::RowOutput output(call_.problem, item_, rows_from(call_, 0).at(item_, row),
                                 {row_max, arch::sum_over_lanes<1>(total)});
#pragma unroll
    for (int index = 0; index < kLaneVecs; ++index) {
#pragma unroll
      for (float& sum : merged[index].values) sum = arch::sum_over_lanes<kLanes>(sum);
      int vec = first_vec + (index * kLanes);
      if constexpr (kFp16) put_in_order(merged[index], vec);
      if (arch::lane() < kLanes) output.store(merged[index], vec);
    }
  }

  const DecodeCall& call_;
  const core::WorkItem& item_;
  const plan::SplitGroup split_group_;
  const int vecs_;
};

// A warp's share of a meeting's spans, where each of the `ctas` has `warps`.
HEEDFUL_DEVICE core::Slice slice_of_warp(core::Slice ctas, core::Slice warps) {
  const int32_t count = arch::uniform(ctas.count);
  return {(warps.index * count) + arch::uniform(ctas.index), warps.count * count};
}

// Calls use<Merger>(), with the widest span that takes its parts in one round of loads.
template <bool kFp16, class Use>
HEEDFUL_DEVICE auto with_combiner_of(int32_t splits, Use use) {
  using Rows = Combiner<arch::kWarpThreads, 4, kFp16>;
  using Quarters = Combiner<arch::kWarpThreads, 1, kFp16>;
  using Lines = Combiner<8, 1, kFp16>;
  if (splits <= Rows::kRoundSplits) return use.template operator()<Rows>();
  if (splits <= Quarters::kRoundSplits) return use.template operator()<Quarters>();
  if (splits <= Lines::kRoundSplits) return use.template operator()<Lines>();
  // Narrow groups take half of the registers.
  return use
      .template operator()<std::conditional_t<kFp16, Combiner<8, 1, true, 2 * kUsualCombineLoads>, Combiner<4, 1>>>();
}

template <int kChannels, bool kFp16>
HEEDFUL_DEVICE int max_row_spans(int32_t splits) {
  return with_combiner_of<kFp16>(splits, [&]<class SpanCombiner>() {
    return core::ceil_div(kChannels / tile::kAccVecChannels, SpanCombiner::kSpanVecs);
  });
}

template <bool kFp16>
HEEDFUL_DEVICE void combine_slice(const DecodeCall& call, const ListedPartial& listed, core::Slice slice) {
  // Through shuffles, into uniform registers: the loads in flight need all the others.
  const plan::SplitGroup& given = listed.split_group;
  const plan::SplitGroup split_group{arch::uniform(given.splits), 0, 0, arch::uniform(given.first_partial),
                                     arch::uniform(given.later_partials)};
  with_combiner_of<kFp16>(split_group.splits,
                          [&]<class SpanCombiner>() { SpanCombiner(call, listed.work, split_group).run(slice); });
}

}  // namespace heedful::gpu
