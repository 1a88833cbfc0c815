// The prefill kernel's work list for a batch whose lengths are known only on the device.
#pragma once

#include <cstddef>
#include <cstdint>

#include "plan/planned_sequence.hpp"

namespace heedful::plan {

struct PrefillEntry {
  int32_t first_item;
  int32_t splits;         // splits per block, each an item; see prefill_splits.hpp
  int32_t first_partial;  // the sequence's first partial in the workspace, if it is split
  PlannedSequence sequence;
};

// The plan's entries follow it in memory: one for each sequence that has items, those with the most keys first.
struct PrefillPlan {
  int32_t entries;
  int32_t items;
  int32_t clusters;  // clusters that work; the rest exit at once, to make room for the decode kernel

  static constexpr size_t bytes(int32_t batch) {
    return sizeof(PrefillPlan) + ((static_cast<size_t>(batch) + 1) * sizeof(PrefillEntry));
  }
  HEEDFUL_RULE PrefillEntry& entry(int32_t index) { return reinterpret_cast<PrefillEntry*>(this + 1)[index]; }
  HEEDFUL_RULE const PrefillEntry& entry(int32_t index) const {
    return reinterpret_cast<const PrefillEntry*>(this + 1)[index];
  }
};

// How a sequence is divided into items.
struct PrefillTiling {
  int32_t head_groups = 0;  // head groups, times the channel slices of a V too wide for one item
  int32_t queries = 0;      // queries per block

  HEEDFUL_RULE int32_t blocks(int32_t rows) const { return core::ceil_div(rows, queries); }
};

// A batch's work in keys. Integers add up alike in any order, so the same lengths always get the same plan.
struct BatchLoad {
  unsigned long long decoded_keys;    // keys that the decode kernel reads
  unsigned long long prefill_scores;  // visible keys, summed over prefill queries
  unsigned long long item_keys;       // visible keys, summed over prefill items before any split
};

// Returns how many clusters prefill gets in a mixed batch. Decode is bound by memory, which half of the SMs nearly
// saturate, and prefill by the tensor cores. So running side by side is quicker, as long as prefill is the shorter.
HEEDFUL_RULE int32_t prefill_clusters(BatchLoad load, const core::Shape& shape, int32_t cache_bytes, int32_t clusters) {
  constexpr float kFlopsPerByte = 230.0F;  // the ratio at which an H100's tensor cores and memory take equally long
  const float prefill_flops = 2.0F * static_cast<float>(load.prefill_scores) * static_cast<float>(shape.gqa_ratio());
  const float decoded_bytes = static_cast<float>(load.decoded_keys) * static_cast<float>(cache_bytes);
  return prefill_flops < kFlopsPerByte * decoded_bytes ? core::ceil_div(clusters, 2) : clusters;
}

}  // namespace heedful::plan
