// When the prefill kernel cuts an item's keys into parts: few queries over a long cache make too few items to go round.
#pragma once

#include <cstdint>

#include "core/work_item.hpp"

namespace heedful::plan {

// A shorter part would not pay for its merge.
inline constexpr int32_t kLeastPartKeys = 384;
// All parts of a call take at most so many turns of the workers, which bounds the workspace.
inline constexpr int32_t kMostPartRounds = 2;

HEEDFUL_RULE bool may_cut_into_parts(const core::Problem& problem) {
  return problem.scheduling.leaves_splits_open() && problem.batching.max_len_k >= 2 * kLeastPartKeys;
}

// For the items of a sequence whose queries see `keys`. `all_keys` is the sum of that over the call's items.
HEEDFUL_RULE int32_t count_parts(int32_t keys, int64_t all_keys, int32_t workers) {
  // Costs, in the time that an item takes for a key.
  constexpr int64_t kWritingKeys = 320;
  constexpr int64_t kMergingKeys = 96;  // for each part, since one worker merges them all
  if (keys < 2 * kLeastPartKeys || all_keys > int64_t{keys} * workers) return 1;
  // One more would take longer to merge than it saves.
  int32_t most = 2;
  while (most < workers && kMergingKeys * most * (most + 1) < keys && kLeastPartKeys * (most + int64_t{1}) <= keys)
    ++most;
  int32_t best = 1;
  int64_t least_time = keys;
  for (int64_t rounds = 1; rounds <= kMostPartRounds; ++rounds) {
    const auto parts = static_cast<int32_t>(core::min<int64_t>(rounds * workers * keys / all_keys, most));
    if (parts < 2) continue;
    const int64_t time = (rounds * ((keys / parts) + kWritingKeys)) + (parts * kMergingKeys);
    if (time >= least_time) continue;
    best = parts;
    least_time = time;
  }
  return best;
}

// One of the items that share their rows.
struct PrefillPart {
  int32_t own = 0;
  int32_t count = 1;
  int32_t first_slot = 0;  // in the workspace; the others' follow
};

// Narrows an item to its part of the window; the first part has the sink tokens too. An item that sees few of its
// sequence's keys makes fewer parts. Returns false if that leaves this one over.
HEEDFUL_RULE bool keep_part(core::WorkItem& item, PrefillPart& part, int32_t tile_keys) {
  const core::TiledRange& window = item.tiles.window;
  part.count = core::clamp(window.tiles / core::ceil_div(kLeastPartKeys, tile_keys), 1, part.count);
  if (part.own >= part.count) return false;
  const int32_t each = window.tiles / part.count;
  const int32_t longer = window.tiles % part.count;
  const int32_t skipped = (part.own * each) + core::min(part.own, longer);
  const int32_t first = part.own == 0 ? 0 : item.tiles.sinks.tiles + skipped;
  const int32_t end = item.tiles.sinks.tiles + skipped + (part.own < longer ? each + 1 : each);
  core::keep_tiles(item, {first, end - first}, tile_keys);
  return true;
}

}  // namespace heedful::plan
