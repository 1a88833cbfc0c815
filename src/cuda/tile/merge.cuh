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

  // Puts the sums against a `row_max` that is no smaller.
  HEEDFUL_DEVICE void raise_row_max(float row_max) {
    const float weight = core::relative_weight(state.row_max, row_max);
    state = {row_max, state.row_sum * weight};
    scale(weight);
  }

  // Like `add`, for a state whose `row_max` is no larger. Its accumulator is `other_acc` times `factor`.
  HEEDFUL_DEVICE void add_below(core::SoftmaxState other, const float (&other_acc)[kChannels], float factor = 1.0F) {
    const float weight = core::relative_weight(other.row_max, state.row_max);
    state.row_sum += other.row_sum * weight;
#pragma unroll
    for (int index = 0; index < kChannels; ++index) acc[index] += other_acc[index] * (weight * factor);
  }

  HEEDFUL_DEVICE void scale(float factor) {
#pragma unroll
    for (float& value : acc) value *= factor;
  }
};

// Stores the channels from `first` on into a row of `dim` channels, aligned or not.
template <int kChannels>
HEEDFUL_DEVICE void store_channels(void* row, DType type, int32_t dim, float (&values)[kChannels], int first) {
  const int count = min(dim - first, kChannels);
  if (count == kChannels && reinterpret_cast<uintptr_t>(row) % gpu::kAlignment == 0) {
    return store_vec<kChannels>(static_cast<char*>(row) + (first * core::element_bytes(type)), type, values);
  }
#pragma unroll 1
  for (int index = 0; index < count; ++index) {
    arch::store_float(row, type, first + index, values[0]);
#pragma unroll
    for (int next = 1; next < kChannels; ++next) values[next - 1] = values[next];  // registers cannot be indexed
  }
}

// One row of the output. The constructor reads all that does not depend on the keys.
class OutputRow {
 public:
  HEEDFUL_DEVICE OutputRow(const core::Problem& problem, core::CachePlace place, int32_t head, float scale)
      : problem_(problem), place_(place), head_(head), scale_(scale), sink_logit_(sink_logit(problem, head)) {}

  // Normalises a vec and stores it. The LSE goes with channel 0.
  template <int kChannels>
  HEEDFUL_DEVICE void store(MergedVec<kChannels>& vec, int channel, bool writes = true) const {
    const core::RowResult result = core::finish_row(vec.state, sink_logit_);
    if (writes && problem_.lse && channel == 0) {
      static_cast<float*>(problem_.lse.data)[problem_.lse.offset(place_.outer, place_.token, head_)] = result.lse;
    }
    vec.scale(result.factor * scale_);
    if (!writes) return;
    store_channels(problem_.out.row(place_.outer, place_.token, head_), problem_.out.dtype, problem_.shape.dim_v,
                   vec.acc, channel);
  }

 private:
  const core::Problem& problem_;
  core::CachePlace place_;
  int32_t head_;
  float scale_;
  float sink_logit_;
};

}  // namespace heedful::tile
