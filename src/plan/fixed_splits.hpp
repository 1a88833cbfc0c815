// The splits that a call's options fix. They follow from a sequence alone, never from the rest of its batch.
#pragma once

#include <cstdint>

#include "core/visibility.hpp"

namespace heedful::plan {

// These limits bound the workspace where the host does not know the lengths.
inline constexpr int32_t kMaxSplitsPerSequence = 32;
inline constexpr int32_t kMaxInvariantSplits = 64;

// Under `batch_invariant`, sequences with up to this many queries get a split for every kInvariantSplitKeys. Longer
// ones have enough blocks to fill a GPU.
inline constexpr int32_t kInvariantSplitKeys = 1024;
HEEDFUL_RULE int32_t max_invariant_split_queries(const core::Shape& shape) {
  return core::max(64 / shape.gqa_ratio(), 8);
}

// The most splits that the options give a block with so many keys.
HEEDFUL_RULE int32_t max_fixed_splits(const core::Scheduling& scheduling, int32_t keys, int32_t tile_keys) {
  int32_t splits = core::min(core::ceil_div(keys, kInvariantSplitKeys), kMaxInvariantSplits);
  if (scheduling.splits != 0) splits = scheduling.splits;
  if (scheduling.splits_per_sequence) splits = kMaxSplitsPerSequence;
  return core::max(core::min(splits, core::ceil_div(keys, tile_keys)), 1);
}

HEEDFUL_RULE int32_t fixed_splits(const core::Problem& problem, int32_t sequence, int32_t len_q, int32_t len_k,
                                  int32_t tile_keys) {
  const core::Scheduling& scheduling = problem.scheduling;
  const core::VisibleKeys keys = core::sequence_keys(problem.rules, len_q, len_k);
  const int32_t splits = max_fixed_splits(scheduling, keys.sinks.size() + keys.window.size(), tile_keys);
  if (scheduling.splits_per_sequence) return core::clamp(scheduling.splits_per_sequence[sequence], 1, splits);
  return scheduling.splits != 0 || len_q <= max_invariant_split_queries(problem.shape) ? splits : 1;
}

}  // namespace heedful::plan
