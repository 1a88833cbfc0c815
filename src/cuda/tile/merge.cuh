// Merges attention results over disjoint keys, and writes the output. Each thread has one vec of one row.
#pragma once

#include "cuda/tile/channels.cuh"
#include "cuda/tile/output.cuh"

namespace heedful::tile {

template <int kChannels>
struct MergedVec {
  core::SoftmaxState state;
  float acc[kChannels] = {};

  HEEDFUL_DEVICE void add(core::SoftmaxState other, const float (&other_acc)[kChannels]) {
    const core::MergeWeights weights = core::merge_into(state, other);
#pragma unroll
    for (int index = 0; index < kChannels; ++index) acc[index] = weights.add(acc[index], other_acc[index]);
  }
};

inline constexpr int kAccVecChannels = 4;

// Four adjacent channels of a row's accumulator.
struct AccVec {
  float values[kAccVecChannels] = {};

  HEEDFUL_DEVICE void scale(float factor) {
#pragma unroll
    for (float& value : values) value *= factor;
  }

  HEEDFUL_DEVICE void add_weighted(float4 other, float weight) {
    values[0] += other.x * weight;
    values[1] += other.y * weight;
    values[2] += other.z * weight;
    values[3] += other.w * weight;
  }
};

// Stores vec number `vec` into a row of `dim` channels, aligned or not.
HEEDFUL_DEVICE void store_acc_vec(void* row, DType type, int32_t dim, AccVec acc, int vec) {
  const int first = vec * kAccVecChannels;
  const int count = min(dim - first, kAccVecChannels);
  if (count == kAccVecChannels && reinterpret_cast<uintptr_t>(row) % gpu::kAlignment == 0) {
    return store_vec<kAccVecChannels>(static_cast<char*>(row) + (first * core::element_bytes(type)), type, acc.values);
  }
#pragma unroll 1
  for (int index = 0; index < count; ++index) {
    arch::store_float(row, type, first + index, acc.values[0]);
    acc = {{acc.values[1], acc.values[2], acc.values[3], 0.0F}};  // registers cannot be indexed
  }
}

// Normalises and writes a finished row, one vec at a time. The LSE is written with vec 0.
class RowOutput {
 public:
  HEEDFUL_DEVICE RowOutput(const core::Problem& problem, const core::WorkItem& item, const Row& row,
                           core::SoftmaxState state)
      : problem_(problem),
        item_(item),
        row_(row),
        result_(finish_row(state, problem, item, row)),
        channels_(problem.out.row(item.rows.outer, row.out_token, row.head)) {
    const int own_kv_head = problem.scales.v.table ? (row.head - item.first_head) / problem.shape.gqa_ratio() : 0;
    result_.factor *= output_scale(problem.scales, item, own_kv_head);
  }

  HEEDFUL_DEVICE void store(AccVec acc, int vec) const {
    if (problem_.lse && vec == 0) store_lse(result_.lse, problem_, item_, row_);
    acc.scale(result_.factor);
    store_acc_vec(channels_, problem_.out.dtype, problem_.shape.dim_v, acc, vec);
  }

 private:
  const core::Problem& problem_;
  const core::WorkItem& item_;
  const Row row_;
  core::RowResult result_;
  void* const channels_;
};

}  // namespace heedful::tile
