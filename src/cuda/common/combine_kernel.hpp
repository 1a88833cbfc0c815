// The split-KV combine as a launch of its own, for partials so large that all SMs should share the work. The attention
// kernel lists its partials (list_partials.cuh). For each entry, this kernel combines an equal slice of the block's
// output.
#pragma once

#include <cstddef>

#include "cuda/common/decode_call.hpp"
#include "plan/decode_schedule.hpp"

namespace heedful::gpu {

struct alignas(kAlignment) ListedPartial {
  plan::SplitGroup split_group;  // with fewer than two splits, there is nothing to combine
  core::WorkItem work;
};

// The list's entries follow it in memory, one for each partial.
struct alignas(kAlignment) PartialList {
  int32_t count;

  // The bytes of the partials and of their list, which follows them.
  static size_t bytes_with(const plan::PartialSpace& partials) {
    return partials.bytes() + sizeof(PartialList) + (partials.count * sizeof(ListedPartial));
  }
  // Returns null if nothing is ever split.
  static PartialList* after(const plan::PartialSpace& partials, std::byte* workspace) {
    return partials.count == 0 ? nullptr : reinterpret_cast<PartialList*>(workspace + partials.bytes());
  }
  HEEDFUL_RULE ListedPartial& at(int32_t partial) { return reinterpret_cast<ListedPartial*>(this + 1)[partial]; }
};

// Launches the combine kernel, unless `list` is null. With kFp16, the partials are those of fp16_partial.cuh.
template <bool kFp16 = false>
void combine_partials(const DecodeCall& call, PartialList* list, int32_t max_partials,
                      const core::Execution& execution);

}  // namespace heedful::gpu
