// The end of an item whose accumulator is in a warp's registers: its rows go to the output, or to a partial.
#pragma once

#include "cuda/common/items.cuh"
#include "cuda/common/stacks.cuh"
#include "cuda/tile/output.cuh"

namespace heedful::gpu {

// An infinity gives NaN, which fmaxf passes over. It would otherwise set the scale, and so spoil the other channels.
HEEDFUL_DEVICE float finite_magnitude(float value) { return fabsf(fmaf(value, 0.0F, value)); }

// The scale makes the largest value 2^15, so that it and its equals are exact. At the least scale, FP16's normal
// numbers end where FP32's do. A smaller one would be flushed to zero when the combine weights it.
HEEDFUL_DEVICE float partial_scale(float largest) { return fmaxf(largest * 0x1p-15F, 0x1p-112F); }

// In this file, only with kStacks can the item be a stack.
template <bool kStacks>
HEEDFUL_DEVICE std::byte* partial_row(const Call& call, const core::WorkItem& item, const tile::Row& row) {
  if (kStacks && is_stack(item)) {
    const plan::StackedQuery& query = call.stacked[row.out_token];
    return call.partials.row(query.partial_token + (item.partial_token * query.len_q), row.head);
  }
  return call.partials.row(item.partial_token + (row.out_token - item.rows.start - item.first_query), row.head);
}

// Two lanes, `half` 0 and 1, fill the header's sector.
HEEDFUL_DEVICE void store_piece_header(std::byte* row, int channel, int half, core::SoftmaxState state, float scale,
                                       bool poisoned) {
  reinterpret_cast<float4*>(row + plan::Partials::header_offset(channel))[half] = {
      state.row_max, poisoned ? core::kNaN : state.row_sum, scale, 0.0F};
}

// `first_channel` is a multiple of plan::kPieceChannels. state_of(lane row) gives a row's softmax state.
template <bool kStacks, int kFirst = 0, int kColumns, class StateOf>
HEEDFUL_DEVICE void store_partial(tile::Fragment<kColumns>& acc, StateOf state_of, const Call& call,
                                  const core::WorkItem& item, const tile::WarpRows& rows, int first_channel) {
  constexpr int kEnd = core::min(kFirst + plan::kPieceChannels, kColumns);
  const int channel = first_channel + kFirst;
#pragma unroll
  for (int row = 0; row < tile::kLaneRows; ++row) {
    float chains[2] = {};
#pragma unroll
    for (int index = kFirst / tile::kQuadLanes; index < kEnd / tile::kQuadLanes; ++index) {
      chains[index % 2] = fmaxf(chains[index % 2], finite_magnitude(acc.at(row, index)));
    }
    const float scale = partial_scale(tile::quad_max(fmaxf(chains[0], chains[1])));
    const tile::Row at = rows.of_lane(item, row);
    std::byte* const target = partial_row<kStacks>(call, item, at);
    const int offset = call.partials.channel_offset(channel);
    const int columns = at.live ? (call.partials.row_bytes - offset) / 2 : 0;
    if (columns > 0 && tile::quad_lane() < 2) {
      store_piece_header(target, channel, tile::quad_lane(), state_of(row), scale, item.poisoned != 0);
    }
    const float factor = arch::reciprocal(scale);
    const auto pair_at = [&](int index) {
      return arch::pack<core::DType::kFloat16>(acc.at(row, index) * factor, acc.at(row, index + 1) * factor);
    };
#pragma unroll
    for (int column = 0; column < kEnd - kFirst; column += plan::Partials::kChannelMultiple) {
      const int index = (kFirst + column) / tile::kQuadLanes;
      const uint2 four{pair_at(index), pair_at(index + 2)};
      if (column < columns) reinterpret_cast<uint2*>(target + offset + (2 * column))[tile::quad_lane()] = four;
    }
  }
  if constexpr (kEnd < kColumns) store_partial<kStacks, kEnd>(acc, state_of, call, item, rows, first_channel);
}

// Only with kAnyOutput can the output be other than Call::output_in_chunks.
template <bool kAnyOutput, int kColumns>
HEEDFUL_DEVICE void store_output(tile::Fragment<kColumns>& acc, const float (&factors)[tile::kLaneRows],
                                 const Call& call, const core::WorkItem& item, const tile::WarpRows& rows,
                                 int first_channel) {
  if (kAnyOutput && !call.output_in_chunks) {
    tile::store_elements(acc, factors, call.problem, item, rows, first_channel);
  } else if (call.problem.out.dtype == core::DType::kFloat16) {
    tile::store_in_chunks<core::DType::kFloat16>(acc, factors, call.problem, item, rows, first_channel);
  } else {
    tile::store_in_chunks<core::DType::kBFloat16>(acc, factors, call.problem, item, rows, first_channel);
  }
}

// Gives the factors that make this lane's rows of the accumulator the output.
HEEDFUL_DEVICE void finish_rows(float (&factors)[tile::kLaneRows], const core::SoftmaxState (&states)[tile::kLaneRows],
                                const core::Problem& problem, const core::WorkItem& item, const tile::WarpRows& rows,
                                bool stores_lse) {
#pragma unroll
  for (int row = 0; row < tile::kLaneRows; ++row) {
    const tile::Row at = rows.of_lane(item, row);
    const core::RowResult result = tile::finish_row(states[row], problem, item, at);
    if (problem.lse && stores_lse && tile::quad_lane() == 0) tile::store_lse(result.lse, problem, item, at);
    factors[row] = result.factor * tile::output_scale(problem.scales, item);
  }
  __syncwarp();
}

// Stores a partial or the output. The LSE goes with channel 0.
template <bool kAnyOutput, bool kStacks, int kColumns>
HEEDFUL_DEVICE void store_rows(tile::Fragment<kColumns>& acc, const core::SoftmaxState (&states)[tile::kLaneRows],
                               const Call& call, const core::WorkItem& item, const tile::WarpRows& rows,
                               int first_channel) {
  if (arch::comes_first(item.is_split()))
    return store_partial<kStacks>(acc, [&](int row) { return states[row]; }, call, item, rows, first_channel);
  float factors[tile::kLaneRows];
  finish_rows(factors, states, call.problem, item, rows, first_channel == 0);
  store_output<kAnyOutput>(acc, factors, call, item, rows, first_channel);
}

}  // namespace heedful::gpu
