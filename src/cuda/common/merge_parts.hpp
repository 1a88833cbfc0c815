// A merge in a launch of its own, for parts so large that all multiprocessors should share it. The attention kernel
// lists its parts (list_parts.cuh); for each, the merge takes an equal share of its block's output.
#pragma once

#include <cstddef>

#include "cuda/common/decode_call.hpp"
#include "plan/decode_cut.hpp"

namespace heedful::gpu {

struct alignas(kAlignment) ListedPart {
  plan::Meeting meeting;  // with fewer than two parts, there is nothing to merge
  core::WorkItem work;
};

// Followed in memory by an entry for each slot.
struct alignas(kAlignment) PartList {
  int32_t slots;

  // Of the parts and their list, which follows them.
  static size_t bytes_with(const plan::PartSpace& parts) {
    return parts.bytes() + sizeof(PartList) + (parts.slots * sizeof(ListedPart));
  }
  // Null when nothing is ever split.
  static PartList* after(const plan::PartSpace& parts, std::byte* workspace) {
    return parts.slots == 0 ? nullptr : reinterpret_cast<PartList*>(workspace + parts.bytes());
  }
  HEEDFUL_RULE ListedPart& at(int32_t slot) { return reinterpret_cast<ListedPart*>(this + 1)[slot]; }
};

// Does nothing without a list. With kNarrow, the parts are those of narrow_part.cuh.
template <bool kNarrow = false>
void merge_parts(const DecodeCall& call, PartList* list, int32_t most_slots, const core::Execution& execution);

}  // namespace heedful::gpu
