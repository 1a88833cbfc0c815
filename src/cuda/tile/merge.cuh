// Merging attention over disjoint keys, a few channels of one row to a thread.
#pragma once

#include "cuda/tile/channels.cuh"
#include "cuda/tile/output.cuh"

namespace heedful::tile {

template <int kChannels>
struct MergedRun {
  core::SoftmaxState state;
  float sums[kChannels] = {};

  HEEDFUL_DEVICE void add(core::SoftmaxState other, const float (&other_sums)[kChannels]) {
    const core::MergeWeights weights = core::merge_into(state, other);
#pragma unroll
    for (int index = 0; index < kChannels; ++index) sums[index] = weights.add(sums[index], other_sums[index]);
  }
};

inline constexpr int kGroupChannels = 4;

// Weighted sums of four adjacent channels.
struct GroupSums {
  float values[kGroupChannels] = {};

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

// Into a row of `dim` channels, aligned or not.
HEEDFUL_DEVICE void store_group(void* row, DType type, int32_t dim, GroupSums sums, int group) {
  const int first = group * kGroupChannels;
  const int count = min(dim - first, kGroupChannels);
  if (count == kGroupChannels && reinterpret_cast<uintptr_t>(row) % gpu::kAlignment == 0) {
    return store_run<kGroupChannels>(static_cast<char*>(row) + (first * core::element_bytes(type)), type, sums.values);
  }
#pragma unroll 1
  for (int index = 0; index < count; ++index) {
    arch::store_float(row, type, first + index, sums.values[0]);
    sums = {{sums.values[1], sums.values[2], sums.values[3], 0.0F}};  // registers cannot be indexed
  }
}

// Writes a finished row, a group of channels at a time. Its LSE goes with group 0.
class RowOutput {
 public:
  HEEDFUL_DEVICE RowOutput(const core::Problem& problem, const core::WorkItem& item, const Row& row,
                           core::SoftmaxState state)
      : problem_(problem),
        item_(item),
        row_(row),
        result_(finish_row(state, problem, item, row)),
        channels_(problem.out.row(item.rows.outer, row.out_token, row.head)) {
    const int own_kv_head = problem.scales.v.table ? (row.head - item.first_head) / problem.shape.group() : 0;
    result_.factor *= output_scale(problem.scales, item, own_kv_head);
  }

  HEEDFUL_DEVICE void store(GroupSums sums, int group) const {
    if (problem_.lse && group == 0) store_lse(result_.lse, problem_, item_, row_);
    sums.scale(result_.factor);
    store_group(channels_, problem_.out.dtype, problem_.shape.dim_v, sums, group);
  }

 private:
  const core::Problem& problem_;
  const core::WorkItem& item_;
  const Row row_;
  core::RowResult result_;
  void* const channels_;
};

}  // namespace heedful::tile
