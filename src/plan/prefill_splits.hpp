// When the prefill kernel cuts an item's keys into parts: few queries over a long cache make too few items to go round.
#pragma once

#include <cstdint>

#include "core/work_item.hpp"

namespace heedful::plan {

// A shorter part would not pay for its merge.
inline constexpr int32_t kMinSplitKeys = 384;
// All parts of a call take at most so many turns of the workers, which bounds the workspace.
inline constexpr int32_t kMaxSplitRounds = 2;

HEEDFUL_RULE bool may_split_keys(const core::Problem& problem) {
  return problem.scheduling.planner_chooses_splits() && problem.batching.max_len_k >= 2 * kMinSplitKeys;
}

// For the items of a sequence whose queries see `keys`. `all_keys` is the sum of that over the call's items.
HEEDFUL_RULE int32_t count_splits(int32_t keys, int64_t all_keys, int32_t clusters) {
  // Costs, in the time that an item takes for a key.
  constexpr int64_t kWritingKeys = 320;
  constexpr int64_t kCombiningKeys = 96;  // for each part, since one worker merges them all
  if (keys < 2 * kMinSplitKeys || all_keys > int64_t{keys} * clusters) return 1;
  // One more would take longer to merge than it saves.
  int32_t upper = 2;
  while (upper < clusters && kCombiningKeys * upper * (upper + 1) < keys &&
         kMinSplitKeys * (upper + int64_t{1}) <= keys)
    ++upper;
  int32_t best = 1;
  int64_t min_time = keys;
  for (int64_t rounds = 1; rounds <= kMaxSplitRounds; ++rounds) {
    const auto splits = static_cast<int32_t>(core::min<int64_t>(rounds * clusters * keys / all_keys, upper));
    if (splits < 2) continue;
    const int64_t time = (rounds * ((keys / splits) + kWritingKeys)) + (splits * kCombiningKeys);
    if (time >= min_time) continue;
    best = splits;
    min_time = time;
  }
  return best;
}

// One of the items that share their rows.
struct PrefillSplit {
  int32_t own = 0;
  int32_t count = 1;
  int32_t first_partial = 0;  // in the workspace; the others' follow
};

// Narrows an item to its part of the window; the first part has the sink tokens too. An item that sees few of its
// sequence's keys makes fewer parts. Returns false if that leaves this one over.
HEEDFUL_RULE bool keep_split(core::WorkItem& item, PrefillSplit& split, int32_t tile_keys) {
  const core::TiledRange& window = item.tiles.window;
  split.count = core::clamp(window.tiles / core::ceil_div(kMinSplitKeys, tile_keys), 1, split.count);
  if (split.own >= split.count) return false;
  const int32_t each = window.tiles / split.count;
  const int32_t longer = window.tiles % split.count;
  const int32_t skipped = (split.own * each) + core::min(split.own, longer);
  const int32_t first = split.own == 0 ? 0 : item.tiles.sinks.tiles + skipped;
  const int32_t end = item.tiles.sinks.tiles + skipped + (split.own < longer ? each + 1 : each);
  core::keep_tiles(item, {first, end - first}, tile_keys);
  return true;
}

}  // namespace heedful::plan
