// The prefill kernel's work list for a batch whose lengths are known only on the device.
#pragma once

#include <cstddef>
#include <cstdint>

#include "plan/planned_sequence.hpp"

namespace heedful::plan {

struct PrefillEntry {
  int32_t first_item;
  PlannedSequence sequence;
};

// Followed in memory by its entries: the sequences that have items, those with the most keys first.
struct PrefillPlan {
  int32_t entries;
  int32_t items;

  static constexpr size_t bytes(int32_t batch) {
    return sizeof(PrefillPlan) + ((static_cast<size_t>(batch) + 1) * sizeof(PrefillEntry));
  }
  HEEDFUL_RULE PrefillEntry& entry(int32_t index) { return reinterpret_cast<PrefillEntry*>(this + 1)[index]; }
  HEEDFUL_RULE const PrefillEntry& entry(int32_t index) const {
    return reinterpret_cast<const PrefillEntry*>(this + 1)[index];
  }
};

// How a sequence is cut into items.
struct PrefillCut {
  int32_t columns = 0;  // packs of heads, times the parts of a wide V
  int32_t queries = 0;  // in one item
};

}  // namespace heedful::plan
