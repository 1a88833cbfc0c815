// Split-KV in the prefill kernel, for when a few queries over a long cache make too few items to fill the GPU.
#pragma once

#include <cstdint>

#include "core/work_item.hpp"

namespace heedful::plan {

// A shorter split would not pay for its combine.
inline constexpr int32_t kMinSplitKeys = 384;
// All splits of a call take at most this many waves of the clusters, which bounds the workspace.
inline constexpr int32_t kMaxSplitRounds = 2;

HEEDFUL_RULE bool may_split_keys(const core::Problem& problem) {
  return problem.scheduling.planner_chooses_splits() && problem.batching.max_len_k >= 2 * kMinSplitKeys;
}

// Returns the splits per block of a sequence whose queries see `keys` keys. `all_keys` is the sum of that number over
// the call's unsplit items.
HEEDFUL_RULE int32_t count_splits(int32_t keys, int64_t all_keys, int32_t clusters) {
  // Costs are measured in the time that an item spends on one key.
  constexpr int64_t kWritingKeys = 320;   // writing a partial
  constexpr int64_t kCombiningKeys = 96;  // per split, since one cluster combines them all
  if (keys < 2 * kMinSplitKeys || all_keys > int64_t{keys} * clusters) return 1;
  // The limit is where one more split would take longer to combine than it saves.
  int32_t max_splits = 2;
  while (max_splits < clusters && kCombiningKeys * max_splits * (max_splits + 1) < keys &&
         kMinSplitKeys * (max_splits + int64_t{1}) <= keys)
    ++max_splits;
  int32_t best = 1;
  int64_t min_time = keys;
  for (int64_t waves = 1; waves <= kMaxSplitRounds; ++waves) {
    const auto splits = static_cast<int32_t>(core::min<int64_t>(waves * clusters * keys / all_keys, max_splits));
    if (splits < 2) continue;
    const int64_t time = (waves * ((keys / splits) + kWritingKeys)) + (splits * kCombiningKeys);
    if (time >= min_time) continue;
    best = splits;
    min_time = time;
  }
  return best;
}

// An item's place in its split group: the splits of one block.
struct PrefillSplit {
  int32_t own = 0;  // this split's index
  int32_t count = 1;
  int32_t first_partial = 0;  // split 0's partial in the workspace; the other splits' follow
};

// Restricts an item to its split of the window; the first split has the sink tokens too. A block that sees few of its
// sequence's keys makes fewer splits. Returns false if this split is then not needed.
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
