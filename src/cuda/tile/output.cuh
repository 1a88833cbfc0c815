// The end of a row: its LSE, and its output straight from registers to global memory.
#pragma once

#include "core/softmax_state.hpp"
#include "cuda/tile/rows.cuh"

namespace heedful::tile {

// Writes the LSE if `writes_lse`, and returns what turns the row's weighted sum of stored values into its output.
HEEDFUL_DEVICE float finish_row(core::SoftmaxState state, const core::Problem& problem, const core::WorkItem& item,
                                const Row& row, bool writes_lse) {
  const core::FloatMatrix& sinks = problem.scoring.sink_logits;
  const float sink = sinks ? arch::load_float(sinks.data, sinks.dtype, sinks.offset(0, row.head)) : -core::kInfinity;
  if (!row.live) state.sum = 0.0F;
  if (item.spoiled != 0) state.sum = core::kNaN;
  const core::RowResult result = core::finish_row(state, sink);
  if (problem.lse && row.stored && writes_lse) {
    static_cast<float*>(problem.lse.data)[problem.lse.offset(item.rows.outer, row.out_token, row.head)] = result.lse;
  }
  if (item.len_k == 0) return result.factor;
  return result.factor * problem.scales.v.at(item.sequence, item.kv_head) * problem.scales.out.at(0, 0);
}

// For rows of a 16-bit type in whole, aligned chunks of 16 bytes. It needs no shared memory: a quad trades pairs of
// columns so that each lane writes a chunk.
template <DType kType, int kColumns>
HEEDFUL_DEVICE void store_in_chunks(Fragment<kColumns>& sums, const float (&factors)[kLaneRows],
                                    const core::Problem& problem, const core::WorkItem& item, const WarpRows& rows) {
  constexpr int kChunkColumns = 8;
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const Row at = rows.of_lane(item, row);
    uint16_t* const channels =
        static_cast<uint16_t*>(problem.out.data) + problem.out.offset(item.rows.outer, at.out_token, at.head);
    uint4* const chunks = reinterpret_cast<uint4*>(channels + item.first_channel) + quad_lane();
    const int columns_left = (at.stored ? problem.shape.dim_v - item.first_channel : 0) - (quad_lane() * kChunkColumns);
#pragma unroll
    for (int chunk = 0; chunk < kColumns / kChunkColumns; chunk += kQuadLanes) {
      uint32_t words[kQuadLanes];
#pragma unroll
      for (int word = 0; word < kQuadLanes; ++word) {
        const int first = 2 * (chunk + word);
        words[word] = arch::pack<kType>(sums.at(row, first) * factors[row], sums.at(row, first + 1) * factors[row]);
      }
      transpose_in_quad(words);
      if (chunk * kChunkColumns < columns_left) chunks[chunk] = {words[0], words[1], words[2], words[3]};
    }
  }
}

template <DType kType, int kColumns>
HEEDFUL_DEVICE void store_row_elements(Fragment<kColumns>& sums, int row, float factor, void* channels, int columns) {
  sums.each_in_row(row, [&](float& sum, int column) {
    if (column < columns) arch::store_float(channels, kType, column, sum * factor);
  });
}

// For any output type, width and alignment.
template <int kColumns>
HEEDFUL_DEVICE void store_elements(Fragment<kColumns>& sums, const float (&factors)[kLaneRows],
                                   const core::Problem& problem, const core::WorkItem& item, const WarpRows& rows) {
  const core::HeadTensor& out = problem.out;
  const int first_column = item.first_channel + lane_column();
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const Row at = rows.of_lane(item, row);
    void* const channels = static_cast<char*>(out.row(item.rows.outer, at.out_token, at.head)) +
                           (first_column * core::element_bytes(out.dtype));
    const int columns = (at.stored ? problem.shape.dim_v : 0) - first_column;
    arch::with_float_type(
        out.dtype, [&]<DType kType>() { store_row_elements<kType>(sums, row, factors[row], channels, columns); });
  }
}

}  // namespace heedful::tile
