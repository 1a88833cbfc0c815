// The tiles that a block really visits under key ranges and a block mask, by which the planner balances the SMs.
//
// This is an estimate from a few loads. Kernels take a split as a share of whatever they visit, so only the balance
// depends on it, and the index data need not have been checked.
#pragma once

#include <cstdint>

#include "core/sparsity.hpp"
#include "plan/task.hpp"

namespace heedful::plan {

struct Visits {
  core::KeyRanges ranges;
  core::BlockMask mask;

  static Visits of(const core::Problem& problem) {
    if (problem.sparsity == nullptr || core::has_lists(problem)) return {};
    return {problem.sparsity->ranges, problem.sparsity->block_mask};
  }

  HEEDFUL_RULE explicit operator bool() const { return ranges || mask; }

  // `task` has all of its block's tiles. The result is at least 1, and no more than those.
  HEEDFUL_RULE int32_t tiles_of(const Task& task, const Tiling& tiling, const core::TokenSpan& rows,
                                int32_t heads) const {
    int64_t keys = core::kMaxTokens;
    if (ranges) keys = keys_in_ranges(task, tiling, rows);
    if (mask) keys = core::min(keys, mean_squares(task, heads) * mask.block_size);
    return static_cast<int32_t>(
        core::clamp<int64_t>(core::ceil_div<int64_t>(keys, tiling.tile_keys), 1, task.tiles(tiling.tile_keys)));
  }

 private:
  // Most ranges move on with their queries, so a block's first and last stand for the others.
  HEEDFUL_RULE int32_t keys_in_ranges(const Task& task, const Tiling& tiling, const core::TokenSpan& rows) const {
    const core::KeyRange first = ranges.at(core::query_token(rows, task.first_query), task.len_k);
    const core::KeyRange last =
        ranges.at(core::query_token(rows, task.first_query + task.queries(tiling) - 1), task.len_k);
    const core::VisibleKeys keys =
        overlap(task.keys.reachable, {core::min(first.begin, last.begin), core::max(first.end, last.end)});
    return keys.sinks.size() + keys.window.size();
  }

  // A task serves all heads, whose rows of squares may differ.
  HEEDFUL_RULE int64_t mean_squares(const Task& task, int32_t heads) const {
    constexpr int64_t kSamples = 4;
    int64_t sum = 0;
    for (int64_t sample = 0; sample < kSamples; ++sample) {
      const auto head = static_cast<int32_t>(sample * heads / kSamples);
      sum += core::max(mask.row(task.sequence, head, task.first_query).count, 0);
    }
    return core::ceil_div(sum, kSamples);
  }
};

}  // namespace heedful::plan
