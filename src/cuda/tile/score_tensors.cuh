// Applies the caller's bias and boolean masks to a tile of scores.
//
// A lane's own columns come in pairs, and reading those would waste the load unit. So where it can, each lane reads 16
// adjacent bytes, and the quad trades them.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/tile/rows.cuh"

namespace heedful::tile {

// Prefetches into L2 one row of a tile of a bias or mask, if the call has that tensor.
template <int kColumns>
HEEDFUL_DEVICE void prefetch_scores(const core::ScoreTensor& tensor, const core::WorkItem& item, const Row& row,
                                    const core::KeyTile& tile) {
  if (!tensor || tensor.key_stride != 1) return;
  const int element_bytes = core::element_bytes(tensor.dtype);
  const char* const first = static_cast<const char*>(tensor.row(item.sequence, row.head, row.query)) +
                            (int64_t{tile.first_key} * element_bytes);
  const int bytes = tile_column<kColumns>(tile.keys.end, tile) * element_bytes;
#pragma unroll 1
  for (int byte = 0; byte < bytes; byte += arch::kLineBytes) arch::prefetch_line_to_l2(first + byte);
}

// The columns of a tile that may be read: low .. high - 1.
struct ReadableColumns {
  int low;
  int high;
};

// Reads a lane's two rows of a bias or mask. `rows` point to the tile's column 0.
template <class Element, int kColumns>
struct TileOfTensor {
  const Element* rows[kLaneRows];
  int64_t stride;
  ReadableColumns readable;

  // The tensor's column 0 is `first_key`.
  HEEDFUL_DEVICE TileOfTensor(const core::ScoreTensor& tensor, int32_t first_key, const WarpRows& warp_rows,
                              const core::WorkItem& item, const core::KeyTile& tile)
      : stride(tensor.key_stride),
        readable{tile_column<kColumns>(max(tile.keys.begin, first_key), tile),
                 tile_column<kColumns>(tile.keys.end, tile)} {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const Row at = warp_rows.of_lane(item, row);
      rows[row] = static_cast<const Element*>(tensor.row(item.sequence, at.head, at.query)) +
                  ((int64_t{tile.first_key} - first_key) * stride);
    }
  }

  // Returns whether the warp can read the tile in 16-byte chunks. All lanes get the same answer.
  HEEDFUL_DEVICE bool reads_in_chunks() const {
    const auto addresses = reinterpret_cast<uintptr_t>(rows[0]) | reinterpret_cast<uintptr_t>(rows[1]);
    return __all_sync(arch::kAllLanes,
                      addresses % sizeof(uint4) == 0 && stride == 1 && readable.low == 0 && readable.high == kColumns);
  }

  // Loads chunk 4 x `round` + quad_lane() of a row, or zeros past the tile.
  HEEDFUL_DEVICE uint4 chunk(int row, int round) const {
    constexpr int kChunks = kColumns * sizeof(Element) / sizeof(uint4);
    const int index = (round * kQuadLanes) + quad_lane();
    return index < kChunks ? __ldg(reinterpret_cast<const uint4*>(rows[row]) + index) : uint4{};
  }

  // Loads the element in the nearest readable column; there must be one.
  HEEDFUL_DEVICE Element nearest(int row, int column) const {
    return __ldg(rows[row] + (core::clamp(column, readable.low, readable.high - 1) * stride));
  }
};

template <DType kType, int kColumns>
HEEDFUL_DEVICE void add_bias_chunks(Fragment<kColumns>& scores, const TileOfTensor<uint16_t, kColumns>& bias) {
  constexpr int kRounds = core::ceil_div(kColumns, 32);
  uint4 chunks[kLaneRows][kRounds];
#pragma unroll
  for (int index = 0; index < kLaneRows * kRounds; ++index) {
    chunks[index / kRounds][index % kRounds] = bias.chunk(index / kRounds, index % kRounds);
  }
#pragma unroll
  for (int index = 0; index < kLaneRows * kRounds; ++index) {
    const int row = index / kRounds;
    const uint4 chunk = chunks[row][index % kRounds];
    uint32_t pairs[kQuadLanes] = {chunk.x, chunk.y, chunk.z, chunk.w};
    transpose_in_quad(pairs);
#pragma unroll
    for (int pair = 0; pair < kQuadLanes; ++pair) {
      const int first = 2 * ((index % kRounds * kQuadLanes) + pair);
      if (first >= Fragment<kColumns>::kPerRow) continue;
      const float2 values = arch::unpack<kType>(pairs[pair]);
      scores.at(row, first) += values.x;
      scores.at(row, first + 1) += values.y;
    }
  }
}

template <class Element, int kColumns, class ToFloat>
HEEDFUL_DEVICE void add_bias_elements(Fragment<kColumns>& scores, const TileOfTensor<Element, kColumns>& bias,
                                      ToFloat to_float) {
  // This loop is not unrolled: with all loads in flight at once, the registers would run out.
  constexpr int kRoundColumns = core::min(kColumns, 32);
  constexpr int kRoundValues = kLaneRows * Fragment<kRoundColumns>::kPerRow;
#pragma unroll 1
  for (int round = 0; round < kColumns / kRoundColumns; ++round) {
    Fragment<kRoundColumns> values;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      values.each_in_row(row, [&](float& value, int column) {
        value = to_float(bias.nearest(row, (round * kRoundColumns) + column + lane_column()));
      });
    }
#pragma unroll
    for (int index = 0; index < kLaneRows * Fragment<kColumns>::kPerRow; ++index) {
      if (index / kRoundValues == round) scores.values[index] += values.values[index % kRoundValues];
    }
  }
}

template <int kColumns>
HEEDFUL_DEVICE void add_bias(Fragment<kColumns>& scores, const core::ScoreTensor& tensor, const WarpRows& rows,
                             const core::WorkItem& item, const core::KeyTile& tile) {
  if (tensor.dtype == DType::kFloat32) {
    add_bias_elements(scores, TileOfTensor<float, kColumns>(tensor, 0, rows, item, tile), [](float x) { return x; });
    return;
  }
  const TileOfTensor<uint16_t, kColumns> bias(tensor, 0, rows, item, tile);
  const bool is_fp16 = tensor.dtype == DType::kFloat16;
  if (!bias.reads_in_chunks()) {
    add_bias_elements(scores, bias, [&](uint32_t bits) {
      return is_fp16 ? arch::unpack<DType::kFloat16>(bits).x : arch::unpack<DType::kBFloat16>(bits).x;
    });
  } else if (is_fp16) {
    add_bias_chunks<DType::kFloat16>(scores, bias);
  } else {
    add_bias_chunks<DType::kBFloat16>(scores, bias);
  }
}

// Bit i says whether byte i is non-zero.
HEEDFUL_DEVICE uint32_t nonzero_bytes(uint32_t word) {
  const uint32_t top_bits = (((word & 0x7F7F7F7FU) + 0x7F7F7F7FU) | word) & 0x80808080U;
  return (top_bits * 0x00204081U) >> 28U;
}

HEEDFUL_DEVICE uint32_t nonzero_bytes(uint4 chunk) {
  return nonzero_bytes(chunk.x) | (nonzero_bytes(chunk.y) << 4U) | (nonzero_bytes(chunk.z) << 8U) |
         (nonzero_bytes(chunk.w) << 12U);
}

// Applies a boolean mask whose column 0 is `first_key`. Keys before that stay visible.
template <int kColumns>
HEEDFUL_DEVICE void hide_masked(Fragment<kColumns>& scores, const core::ScoreTensor& tensor, int32_t first_key,
                                const WarpRows& rows, const core::WorkItem& item, const core::KeyTile& tile) {
  constexpr int kChunkColumns = sizeof(uint4);
  constexpr int kRounds = core::ceil_div(kColumns, kChunkColumns * kQuadLanes);
  const TileOfTensor<uint8_t, kColumns> mask(tensor, first_key, rows, item, tile);
  if (mask.readable.low >= mask.readable.high) return;
  // Each word has a bit for each column of this lane's chunk: row 0 in the low half, row 1 in the high.
  uint32_t visible[kRounds] = {};
  if (mask.reads_in_chunks()) {
#pragma unroll
    for (int index = 0; index < kLaneRows * kRounds; ++index) {
      const uint32_t bits = nonzero_bytes(mask.chunk(index % kLaneRows, index / kLaneRows));
      visible[index / kLaneRows] |= bits << (index % kLaneRows * kChunkColumns);
    }
  } else {
#pragma unroll 4
    for (int bit = 0; bit < kChunkColumns; ++bit) {
#pragma unroll
      for (int index = 0; index < kLaneRows * kRounds; ++index) {
        const int column = (((index / kLaneRows * kQuadLanes) + quad_lane()) * kChunkColumns) + bit;
        const uint32_t set = mask.nearest(index % kLaneRows, column) != 0 || column < mask.readable.low ? 1U : 0U;
        visible[index / kLaneRows] |= set << ((index % kLaneRows * kChunkColumns) + bit);
      }
    }
  }
#pragma unroll
  for (int chunk = 0; chunk < kColumns / kChunkColumns; ++chunk) {
    const uint32_t bits =
        __shfl_sync(arch::kAllLanes, visible[chunk / kQuadLanes], chunk % kQuadLanes, kQuadLanes) >> lane_column();
#pragma unroll
    for (int index = 0; index < 4 * kLaneRows; ++index) {
      const int row = index / 4;
      float& score = scores.at(row, (4 * chunk) + (index % 4));
      const int bit = (row * kChunkColumns) + Fragment<kColumns>::column(index % 4);
      score = (bits & (1U << bit)) != 0 ? score : -core::kInfinity;
    }
  }
}

}  // namespace heedful::tile
