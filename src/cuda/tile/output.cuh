// The epilogue's helpers, which normalise a row, and store its LSE and its output.
#pragma once

#include "core/softmax_state.hpp"
#include "cuda/arch/memory.cuh"
#include "cuda/tile/rows.cuh"

namespace heedful::tile {

HEEDFUL_DEVICE float sink_logit(const core::Problem& problem, int32_t head) {
  const core::FloatMatrix& sinks = problem.scoring.sink_logits;
  return sinks ? arch::load_float(sinks.data, sinks.dtype, sinks.offset(0, head)) : -core::kInfinity;
}

HEEDFUL_DEVICE core::RowResult finish_row(core::SoftmaxState state, const core::Problem& problem,
                                          const core::WorkItem& item, const Row& row) {
  if (!row.live) state.row_sum = 0.0F;
  if (item.poisoned != 0) state.row_sum = core::kNaN;
  return core::finish_row(state, sink_logit(problem, row.head));
}

HEEDFUL_DEVICE void store_lse(float lse, const core::Problem& problem, const core::WorkItem& item, const Row& row) {
  if (!row.stored) return;
  static_cast<float*>(problem.lse.data)[problem.lse.offset(item.rows.outer, row.out_token, row.head)] = lse;
}

// Returns V's scale times the output's. An item with no keys may belong to no sequence, so it reads neither.
HEEDFUL_DEVICE float output_scale(const core::Scales& scales, const core::WorkItem& item) {
  return item.len_k == 0 ? 1.0F : scales.v.at(item.sequence, item.kv_head) * scales.out.at(0, 0);
}

// Stores a warp's 16 rows into a swizzled tile in shared memory.
template <int kColumns, class Tile>
HEEDFUL_DEVICE void store_in_tile(const OperandA<kColumns>& values, const Tile& tile, int first_row) {
#pragma unroll
  for (int step = 0; step < values.kSteps; ++step) {
    const int chunk = (2 * step) + (arch::lane() / kWarpRows);
    arch::stmatrix(tile.address(first_row + (arch::lane() % kWarpRows), chunk), values.steps[step]);
  }
}

template <DType kType, int kColumns, class Tile>
HEEDFUL_DEVICE void store_in_tile(const Fragment<kColumns>& values, const Tile& tile, int first_row) {
  OperandA<kColumns> rounded;
  rounded.template round_from<kType>(values);
  store_in_tile(rounded, tile, first_row);
}

// Does the same for a lane row times `factor`, with no stmatrix. `first_row`, a multiple of 8, is lane 0's in the tile.
template <DType kType, int kColumns, class Tile>
HEEDFUL_DEVICE void stage_row(const Tile& tile, int first_row, int lane, Fragment<kColumns>& acc, int row,
                              float factor) {
  const uint32_t first = tile.address(lane / kQuadLanes, 0) + (lane % kQuadLanes * sizeof(uint32_t));
#pragma unroll
  for (int index = 0; index < Fragment<kColumns>::kPerRow; index += 2) {
    arch::store_word(Tile::moved_along(first, index / 2) + (first_row * arch::kPanelRowBytes),
                     arch::pack<kType>(acc.at(row, index) * factor, acc.at(row, index + 1) * factor));
  }
}

// Stores a lane row, times `factor`, in a 16-bit type. Only its first `columns` exist,
// in whole, aligned chunks of 16 bytes. It needs no shared memory: a quad trades pairs of columns so that each lane
// writes a chunk.
template <DType kType, int kColumns>
HEEDFUL_DEVICE void store_row_in_chunks(Fragment<kColumns>& acc, int row, float factor, void* target, int columns) {
  constexpr int kChunkColumns = 8;
  constexpr int kChunks = kColumns / kChunkColumns;
  uint4* const chunks = static_cast<uint4*>(target) + quad_lane();
  const int columns_left =
      (kChunks % kQuadLanes == 0 ? columns : min(columns, kColumns)) - (quad_lane() * kChunkColumns);
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += kQuadLanes) {
    uint32_t words[kQuadLanes] = {};
#pragma unroll
    for (int word = 0; word < core::min(kQuadLanes, kChunks - chunk); ++word) {
      const int first = 2 * (chunk + word);
      words[word] = arch::pack<kType>(acc.at(row, first) * factor, acc.at(row, first + 1) * factor);
    }
    transpose_in_quad(words);
    if (chunk * kChunkColumns < columns_left) chunks[chunk] = {words[0], words[1], words[2], words[3]};
  }
}

// Stores a 16-bit output whose rows are whole, aligned chunks.
template <DType kType, int kColumns>
HEEDFUL_DEVICE void store_in_chunks(Fragment<kColumns>& acc, const float (&factors)[kLaneRows],
                                    const core::Problem& problem, const core::WorkItem& item, const WarpRows& rows,
                                    int first_channel) {
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const Row at = rows.of_lane(item, row);
    uint16_t* const channels =
        static_cast<uint16_t*>(problem.out.data) + problem.out.offset(item.rows.outer, at.out_token, at.head);
    store_row_in_chunks<kType>(acc, row, factors[row], channels + first_channel,
                               at.stored ? problem.shape.dim_v - first_channel : 0);
  }
}

// Does the same for an FP8 output, whose values are already scaled.
template <DType kType, int kColumns>
HEEDFUL_DEVICE void store_fp8_in_chunks(Fragment<kColumns>& values, const core::Problem& problem,
                                        const core::WorkItem& item, const WarpRows& rows) {
  constexpr int kChunkColumns = 16;
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const Row at = rows.of_lane(item, row);
    uint4* const chunks = static_cast<uint4*>(problem.out.row(item.rows.outer, at.out_token, at.head)) + quad_lane();
    const int columns_left = (at.stored ? problem.shape.dim_v : 0) - (quad_lane() * kChunkColumns);
    const auto pair_at = [&](int first) { return arch::pack<kType>(values.at(row, first), values.at(row, first + 1)); };
#pragma unroll
    for (int chunk = 0; chunk < kColumns / kChunkColumns; chunk += kQuadLanes) {
      uint32_t words[kQuadLanes];  // a pair from each half of a chunk
#pragma unroll
      for (int word = 0; word < kQuadLanes; ++word) {
        words[word] = pair_at(4 * (chunk + word)) | (pair_at((4 * (chunk + word)) + 2) << 16U);
      }
      transpose_in_quad(words);
      if (chunk * kChunkColumns >= columns_left) continue;
      chunks[chunk] = {__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
                       __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)};
    }
  }
}

template <DType kType, int kColumns>
HEEDFUL_DEVICE void store_row_elements(Fragment<kColumns>& acc, int row, float factor, void* channels, int columns) {
  acc.each_in_row(row, [&](float& value, int column) {
    if (column < columns) arch::store_float(channels, kType, column, value * factor);
  });
}

// Stores element by element, which suits any output type, width and alignment.
template <int kColumns>
HEEDFUL_DEVICE void store_elements(Fragment<kColumns>& acc, const float (&factors)[kLaneRows],
                                   const core::Problem& problem, const core::WorkItem& item, const WarpRows& rows,
                                   int first_channel) {
  const core::HeadTensor& out = problem.out;
  const int first_column = first_channel + lane_column();
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const Row at = rows.of_lane(item, row);
    void* const channels = static_cast<char*>(out.row(item.rows.outer, at.out_token, at.head)) +
                           (first_column * core::element_bytes(out.dtype));
    const int columns = (at.stored ? problem.shape.dim_v : 0) - first_column;
    arch::with_float_type(out.dtype,
                          [&]<DType kType>() { store_row_elements<kType>(acc, row, factors[row], channels, columns); });
  }
}

}  // namespace heedful::tile
