// Split-KV partials: writing a split's softmax states and accumulators to the workspace, and combining a block's
// partials into the output. plan/stream_k.hpp defines their layout.
#pragma once

#include "cuda/common/combine_kernel.hpp"
#include "cuda/common/decode_item.cuh"
#include "cuda/common/fp16_partial.cuh"

namespace heedful::gpu {

// `scale` is the row's scale in an FP16 partial.
HEEDFUL_DEVICE void store_partial_state(float* partial_row, core::SoftmaxState state, float scale = 0.0F) {
  reinterpret_cast<float4*>(partial_row)[0] = {state.row_max, state.row_sum, scale, 0.0F};
  reinterpret_cast<float4*>(partial_row)[1] = {};
}

struct RowsOfPartial {
  int first;  // the warp's first row
  int live;   // how many of the item's rows hold queries
};

// kSlices warps call this, with the same rows and a slice of the channels each. They exchange the rows' largest
// magnitudes through `absmax`, in shared memory, and sync() is their barrier. partial_row_of takes a row of the item,
// and state_of a row of the lane.
template <int kSlices, int kRows, int kFragments, int kColumns, class PartialRowOf, class StateOf, class Sync>
HEEDFUL_DEVICE void store_fp16_partial(tile::Fragment<kColumns> (&acc)[kFragments], float (&absmax)[kSlices][kRows],
                                       int slice, RowsOfPartial rows, PartialRowOf partial_row_of, StateOf state_of,
                                       Sync sync) {
#pragma unroll
  for (int row = 0; row < tile::kLaneRows; ++row) {
    const float own = acc_absmax(acc, row);
    if (tile::quad_lane() == 0) absmax[slice][rows.first + tile::row_in_warp(row)] = own;
  }
  __syncwarp();
  sync();
#pragma unroll
  for (int row = 0; row < tile::kLaneRows; ++row) {
    const int index = rows.first + tile::row_in_warp(row);
    if (index >= rows.live) continue;
    float row_absmax = absmax[0][index];
#pragma unroll
    for (int other = 1; other < kSlices; ++other) row_absmax = fmaxf(row_absmax, absmax[other][index]);
    const float scale = partial_scale(row_absmax);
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

// One row of a warp's softmax state and accumulator, in shared memory.
template <int kChannels>
struct WarpResult {
  core::SoftmaxState state;
  alignas(16) float acc[kChannels];
};

struct VecOfRow {
  int row;
  int vec;
};

// Merges one vec of the WarpResults result_of(0) .. result_of(count - 1), which cover different keys, and stores it to
// the output or to the item's partial.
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

// With this many loads in each of eight lanes, one round reads a partial from every SM.
inline constexpr int kUsualCombineLoads = 17;

// Combines a block's partials into the output. A warp takes one *span* at a time: kLanes x kLaneVecs vecs of one row,
// kLaneVecs for each lane. If kLanes is less than a warp, each set of kLanes lanes reads different partials. A *round*
// reads kRoundSplits partials, with up to kLoads loads in flight per lane.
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

  // `warps` divide the spans.
  HEEDFUL_DEVICE void run(core::Slice warps) const {
    // The spans per row are rounded up to a power of two, to spare a division.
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

  // Calls read(step, the partial's row, whether it exists) for splits `own`, `own` + kStride and so on of the round
  // that starts at split `first`.
  template <int kCount, int kStride, class Read>
  HEEDFUL_DEVICE void read_partials(int row, int first, int own, Read read) const {
    // The stride goes through a shuffle, or else each step's offset would be kept in two registers.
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
    float row_sum = 0.0F;  // over the states that this lane reads
#pragma unroll 1
    for (int first = 0; first < split_group_.splits; first += kRoundSplits) {
      State states[kLaneStates];
      Vec values[kSteps][kLaneVecs];
      // All arithmetic waits for the states, so loading them last keeps every load in flight together.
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
      row_sum *= correction;
#pragma unroll
      for (tile::AccVec& vec : merged) vec.scale(correction);
      float weights[kLaneStates];
#pragma unroll
      for (int index = 0; index < kLaneStates; ++index) {
        weights[index] = core::relative_weight(states[index].x, largest);
        row_sum += states[index].y * weights[index];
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
                                 {row_max, arch::sum_over_lanes<1>(row_sum)});
#pragma unroll
    for (int index = 0; index < kLaneVecs; ++index) {
#pragma unroll
      for (float& value : merged[index].values) value = arch::sum_over_lanes<kLanes>(value);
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

// Returns a warp's slice of a split group's spans, where each of the `ctas` has `warps`.
HEEDFUL_DEVICE core::Slice slice_of_warp(core::Slice ctas, core::Slice warps) {
  const int32_t count = arch::uniform(ctas.count);
  return {(warps.index * count) + arch::uniform(ctas.index), warps.count * count};
}

// Calls use<Combiner>() with the widest span (512, 128 or 32 channels) that reads all `splits` partials in one round.
template <bool kFp16, class Use>
HEEDFUL_DEVICE auto with_combiner_of(int32_t splits, Use use) {
  using Span512 = Combiner<arch::kWarpThreads, 4, kFp16>;
  using Span128 = Combiner<arch::kWarpThreads, 1, kFp16>;
  using Span32 = Combiner<8, 1, kFp16>;
  if (splits <= Span512::kRoundSplits) return use.template operator()<Span512>();
  if (splits <= Span128::kRoundSplits) return use.template operator()<Span128>();
  if (splits <= Span32::kRoundSplits) return use.template operator()<Span32>();
  // An FP16 vec takes half the registers, so twice as many loads fit.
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
  // Shuffles move the split group into uniform registers, since the loads in flight need all the others.
  const plan::SplitGroup& given = listed.split_group;
  const plan::SplitGroup split_group{arch::uniform(given.splits), 0, 0, arch::uniform(given.first_partial),
                                     arch::uniform(given.later_partials)};
  with_combiner_of<kFp16>(split_group.splits,
                          [&]<class SpanCombiner>() { SpanCombiner(call, listed.work, split_group).run(slice); });
}

}  // namespace heedful::gpu
