// Where a consumer meets those that have the same rows and other keys. Each writes its sums to the workspace just as
// they lie in its registers, and the last to do so adds them all up, in a fixed order.
#pragma once

#include "cuda/common/shared_counter.cuh"
#include "cuda/sm90/prefill/shared.cuh"
#include "cuda/tile/fragment.cuh"

namespace heedful::sm90::prefill {

// For a whole consumer warpgroup.
template <Config kConfig>
class Meeting {
 public:
  using Sums = tile::Fragment<kConfig.dim_v>;
  using States = core::SoftmaxState[tile::kLaneRows];

  HEEDFUL_DEVICE Meeting(const Parameters& parameters, const plan::PrefillPart& part, int consumer)
      : space_(parameters.part_space),
        errors_(parameters.errors),
        part_{arch::uniform(part.own), arch::uniform(part.count), arch::uniform(part.first_slot)},
        consumer_(consumer),
        first_slab_((part_.first_slot * parameters.cluster * kConfig.consumers) +
                    (slab_of<kConfig>(consumer) * part_.count)) {}

  static HEEDFUL_DEVICE bool counts() { return thread() == 0; }

  // Returns whether this part was the last.
  HEEDFUL_DEVICE bool write(const Sums& sums, const States& states, const uint64_t& start_time) const {
    float4* const words = words_of(part_.own);
    words[0] = {states[0].reference, states[0].sum, states[1].reference, states[1].sum};
#pragma unroll
    for (int word = 0; word < kSumWords; ++word) {
      const float* const four = &sums.values[4 * word];
      words[(1 + word) * arch::kWarpgroupThreads] = {four[0], four[1], four[2], four[3]};
    }
    gpu::SharedCounter& counter = space_.counters[first_slab_];
    if (counts()) counter.join(part_.count, start_time);
    arch::named_barrier_sync(own_barrier<kConfig>(consumer_), arch::kWarpgroupThreads);
    const bool is_last = arch::named_barrier_any(own_barrier<kConfig>(consumer_), arch::kWarpgroupThreads,
                                                 counts() && counter.draw(part_.count, errors_) == part_.count - 1);
    // Unless ptxas can see that a warp branches as one, the whole consumer loses its uniform registers.
    return __all_sync(arch::kAllLanes, is_last) != 0;
  }

  HEEDFUL_DEVICE void merge(Sums& sums, States& states) const {
    sums.clear();
    states[0] = states[1] = {};
#pragma unroll 1
    for (int index = 0; index < part_.count; ++index) {
      const float4* const words = words_of(index);
      const float4 other = words[0];
      const core::MergeWeights upper = core::merge_into(states[0], {other.x, other.y});
      const core::MergeWeights lower = core::merge_into(states[1], {other.z, other.w});
#pragma unroll
      for (int word = 0; word < kSumWords; ++word) {
        const float4 others = words[(1 + word) * arch::kWarpgroupThreads];
        float* const four = &sums.values[4 * word];
        four[0] = upper.add(four[0], others.x);
        four[1] = upper.add(four[1], others.y);
        four[2] = lower.add(four[2], others.z);
        four[3] = lower.add(four[3], others.w);
      }
    }
  }

 private:
  static constexpr int kSumWords = kConfig.dim_v / 8;  // of a thread, after one for its rows' states
  static_assert(kConfig.slab_part_bytes() == (1 + kSumWords) * arch::kWarpgroupThreads * sizeof(float4));

  static HEEDFUL_DEVICE uint32_t thread() { return threadIdx.x % arch::kWarpgroupThreads; }

  HEEDFUL_DEVICE float4* words_of(int part) const {
    return reinterpret_cast<float4*>(space_.slabs + ((first_slab_ + part) * kConfig.slab_part_bytes())) + thread();
  }

  const PartSpace& space_;
  core::Fault* const errors_;
  const plan::PrefillPart part_;
  const int consumer_;
  const int32_t first_slab_;
};

}  // namespace heedful::sm90::prefill
