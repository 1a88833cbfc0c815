// A merge in a launch of its own, for parts so large that all SMs should share it. The attention kernel
// lists its parts (list_partials.cuh); for each, the merge takes an equal share of its block's output.
#pragma once

#include <cstddef>

#include "cuda/common/decode_call.hpp"
#include "plan/decode_schedule.hpp"

namespace heedful::gpu {

struct alignas(kAlignment) ListedPartial {
  plan::SplitGroup split_group;  // with fewer than two parts, there is nothing to merge
  core::WorkItem work;
};

// Followed in memory by an entry for each slot.
struct alignas(kAlignment) PartialList {
  int32_t count;

  // Of the parts and their list, which follows them.
  static size_t bytes_with(const plan::PartialSpace& partials) {
    return partials.bytes() + sizeof(PartialList) + (partials.count * sizeof(ListedPartial));
  }
  // Null when nothing is ever split.
  static PartialList* after(const plan::PartialSpace& partials, std::byte* workspace) {
    return partials.count == 0 ? nullptr : reinterpret_cast<PartialList*>(workspace + partials.bytes());
  }
  HEEDFUL_RULE ListedPartial& at(int32_t partial) { return reinterpret_cast<ListedPartial*>(this + 1)[partial]; }
};

// Does nothing without a list. With kFp16, the parts are those of fp16_partial.cuh.
template <bool kFp16 = false>
void combine_partials(const DecodeCall& call, PartialList* list, int32_t max_partials,
                      const core::Execution& execution);

}  // namespace heedful::gpu
