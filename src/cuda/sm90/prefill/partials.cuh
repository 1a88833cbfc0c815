// The prefill kernel's split-KV combine. Each consumer writes its accumulator to the workspace in register order, and
// the last of its split group to do so combines all the partials, in a fixed order.
#pragma once

#include "cuda/common/shared_counter.cuh"
#include "cuda/sm90/prefill/shared.cuh"
#include "cuda/tile/fragment.cuh"

namespace heedful::sm90::prefill {

// A whole consumer warpgroup uses this together.
template <Config kConfig>
class SplitGroup {
 public:
  using Accumulator = tile::Fragment<kConfig.dim_v>;
  using States = core::SoftmaxState[tile::kLaneRows];

  HEEDFUL_DEVICE SplitGroup(const Parameters& parameters, const plan::PrefillSplit& split, int consumer)
      : space_(parameters.partial_space),
        errors_(parameters.errors),
        split_{arch::uniform(split.own), arch::uniform(split.count), arch::uniform(split.first_partial)},
        consumer_(consumer),
        first_m_tile_((split_.first_partial * parameters.cluster * kConfig.consumers) +
                      (m_tile_of<kConfig>(consumer) * split_.count)) {}

  static HEEDFUL_DEVICE bool is_counter_thread() { return thread() == 0; }

  // Writes this split's partial, and returns whether it was the last of its split group.
  HEEDFUL_DEVICE bool write(const Accumulator& acc, const States& states, const uint64_t& start_time) const {
    float4* const words = words_of(split_.own);
    words[0] = {states[0].row_max, states[0].row_sum, states[1].row_max, states[1].row_sum};
#pragma unroll
    for (int word = 0; word < kAccWords; ++word) {
      const float* const four = &acc.values[4 * word];
      words[(1 + word) * arch::kWarpgroupThreads] = {four[0], four[1], four[2], four[3]};
    }
    gpu::SharedCounter& counter = space_.counters[first_m_tile_];
    if (is_counter_thread()) counter.join(split_.count, start_time);
    arch::named_barrier_sync(own_barrier<kConfig>(consumer_), arch::kWarpgroupThreads);
    const bool is_last =
        arch::named_barrier_any(own_barrier<kConfig>(consumer_), arch::kWarpgroupThreads,
                                is_counter_thread() && counter.draw(split_.count, errors_) == split_.count - 1);
    // Unless ptxas can see that a warp branches as one, the whole consumer loses its uniform registers.
    return __all_sync(arch::kAllLanes, is_last) != 0;
  }

  HEEDFUL_DEVICE void combine(Accumulator& acc, States& states) const {
    acc.clear();
    states[0] = states[1] = {};
#pragma unroll 1
    for (int index = 0; index < split_.count; ++index) {
      const float4* const words = words_of(index);
      const float4 other = words[0];
      const core::MergeWeights upper = core::merge_into(states[0], {other.x, other.y});
      const core::MergeWeights lower = core::merge_into(states[1], {other.z, other.w});
#pragma unroll
      for (int word = 0; word < kAccWords; ++word) {
        const float4 others = words[(1 + word) * arch::kWarpgroupThreads];
        float* const four = &acc.values[4 * word];
        four[0] = upper.add(four[0], others.x);
        four[1] = upper.add(four[1], others.y);
        four[2] = lower.add(four[2], others.z);
        four[3] = lower.add(four[3], others.w);
      }
    }
  }

 private:
  static constexpr int kAccWords = kConfig.dim_v / 8;  // float4s per thread, after one for its rows' states
  static_assert(kConfig.m_tile_partial_bytes() == (1 + kAccWords) * arch::kWarpgroupThreads * sizeof(float4));

  static HEEDFUL_DEVICE uint32_t thread() { return threadIdx.x % arch::kWarpgroupThreads; }

  HEEDFUL_DEVICE float4* words_of(int split) const {
    return reinterpret_cast<float4*>(space_.m_tiles + ((first_m_tile_ + split) * kConfig.m_tile_partial_bytes())) +
           thread();
  }

  const PartialSpace& space_;
  core::Fault* const errors_;
  const plan::PrefillSplit split_;
  const int consumer_;
  const int32_t first_m_tile_;
};

}  // namespace heedful::sm90::prefill
