// Stream-K's line, on which all blocks' tiles lie end to end. A chain takes one range of it.
#pragma once

#include <cstdint>

#include "plan/memory.hpp"

namespace heedful::plan {

struct Range {
  int64_t start;
  int32_t chain;
  bool follows_shared_tasks;
};

struct Line {
  const BlockRecord* records;
  int32_t start_tiles;  // the gap before each block, which stands for the time to start an item
  int64_t range_tiles;
  const Range* ranges = nullptr;  // Without these, range c is chain c's, and has `range_tiles`.
  int32_t range_count = 0;

  HEEDFUL_RULE int64_t start_of(int32_t block) const {
    return records[block].position + ((block + int64_t{1}) * start_tiles);
  }

  HEEDFUL_RULE int32_t range_of(int32_t block, int32_t tile) const {
    const int64_t position = start_of(block) + tile;
    if (ranges == nullptr) return static_cast<int32_t>(position / range_tiles);
    return core::last_at_most(range_count - 1, 0, [&](int32_t range) { return ranges[range].start - position; });
  }

  HEEDFUL_RULE Range at(int32_t range) const {
    if (ranges == nullptr) return {range * range_tiles, range, false};
    return range < range_count ? ranges[range] : Range{INT64_MAX, kNone, false};
  }

  // Gives split `own` of a block the tiles of its range, and returns its place. The chains' first tasks head the table.
  // Any later task starts a block, so the block's number gives it a place after them.
  HEEDFUL_RULE Task* link(Task& task, const PlanMemory& memory, int32_t chains, int32_t blocks, int32_t block,
                          int32_t own) const {
    const int32_t number = range_of(block, 0) + own;
    const Range range = at(number);
    const int64_t end = at(number + 1).start;
    task.first_tile = static_cast<int32_t>(core::max<int64_t>(range.start - start_of(block), 0));
    if (own + 1 < records[block].splits) {
      task.end_tile = static_cast<int32_t>(end - start_of(block));
    } else if (block + 1 < blocks && start_of(block + 1) < end) {
      task.next = chains + block + 1;
    }
    // A block continues a range if the previous block, which ends `start_tiles` earlier, reaches into it.
    Task* const table = memory.lists[kSteps].tasks;
    if (block > 0 && range.start < start_of(block) - start_tiles) return table + chains + block;
    return (range.follows_shared_tasks ? memory.sharing.tasks : table) + range.chain;
  }
};

}  // namespace heedful::plan
