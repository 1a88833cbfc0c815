// A merge in a launch of its own, for parts so large that all multiprocessors should share it. The attention kernel
// lists its parts (list_parts.cuh); for each, the merge takes an equal share of its block's output.
#pragma once

#include <cstddef>

#include "cuda/common/decode_call.hpp"

namespace heedful::gpu {

struct alignas(kAlignment) ListedPart {
  plan::Meeting meeting;  // with fewer than two parts, there is nothing to merge
  core::WorkItem work;
};

// Followed in memory by an entry for each slot.
struct alignas(kAlignment) PartList {
  int32_t slots;

  static constexpr size_t bytes(int32_t slots) { return sizeof(PartList) + (slots * sizeof(ListedPart)); }
  HEEDFUL_RULE ListedPart& at(int32_t slot) { return reinterpret_cast<ListedPart*>(this + 1)[slot]; }
};

void merge_parts(const DecodeCall& call, PartList* list, int32_t most_slots, const core::Execution& execution);

}  // namespace heedful::gpu
