// The epilogues of the FP16-sums kernel. An epilogue is a functor, which each warp calls for each of its finished M
// tiles with all lanes together.
#pragma once

#include "cuda/tile/output.cuh"

namespace heedful::packed {

using core::DType;

// The coordinates of an element of the output. `batch` is 0 with cu_seqlens_q.
struct Place {
  int32_t batch;
  int32_t token;
  int32_t head;
  int32_t channel;
};

// 16 rows of one head's output, in FP32 and in registers, with out_scale applied.
template <int kWidth>
struct OutputTile {
  tile::Fragment<kWidth>& values;
  const core::Problem& problem;
  const core::WorkItem& item;
  tile::WarpRows rows;
  bool in_chunks;  // the output's rows are whole, aligned chunks of 16 bytes

  // Calls visit(float& value, Place) for each of this lane's elements that the output has.
  template <class Visit>
  HEEDFUL_DEVICE void each(Visit visit) {
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      const tile::Row at = rows.of_lane(item, row);
      values.each_in_row(row, [&](float& value, int column) {
        const int channel = column + tile::lane_column();
        if (at.stored && channel < problem.shape.dim_v)
          visit(value, Place{item.rows.outer, at.out_token, at.head, channel});
      });
    }
  }
};

// Stores to `out`, whatever its type and strides. FP16 and BF16 go 16 bytes at a time where they can.
struct PlainStore {
  template <int kWidth>
  HEEDFUL_DEVICE void operator()(OutputTile<kWidth>& output) const {
    constexpr float kOnes[tile::kLaneRows] = {1.0F, 1.0F};
    const DType type = output.problem.out.dtype;
    if (output.in_chunks && type == DType::kFloat16) {
      tile::store_in_chunks<DType::kFloat16>(output.values, kOnes, output.problem, output.item, output.rows, 0);
    } else if (output.in_chunks && type == DType::kBFloat16) {
      tile::store_in_chunks<DType::kBFloat16>(output.values, kOnes, output.problem, output.item, output.rows, 0);
    } else {
      tile::store_elements(output.values, kOnes, output.problem, output.item, output.rows, 0);
    }
  }
};

// Stores as PlainStore does, but FP8 too goes 16 bytes at a time. It has been scaled by out_scale, and saturates.
struct ScaledFp8Store {
  template <int kWidth>
  HEEDFUL_DEVICE void operator()(OutputTile<kWidth>& output) const {
    if (!output.in_chunks || !core::is_fp8(output.problem.out.dtype)) return PlainStore{}(output);
    arch::with_fp8_type(output.problem.out.dtype, [&]<DType kType>() {
      tile::store_fp8_in_chunks<kType>(output.values, output.problem, output.item, output.rows);
    });
  }
};

}  // namespace heedful::packed
