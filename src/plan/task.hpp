// A task is one block of queries against some or all of its key tiles, for every head. The planner lists the tasks, and
// a kernel turns each into one item for each of its groups.
#pragma once

#include <cstdint>

#include "core/work_item.hpp"
#include "plan/divisor.hpp"

namespace heedful::plan {

inline constexpr int32_t kNone = -1;

// How a kernel divides a call into tasks, and a task into groups. A group is a head group. Where one item cannot hold a
// head group's queries or V's channels, the head group has several groups, each one step further on.
struct Tiling {
  core::GqaPacking packing;  // of one M tile
  int32_t block_queries;
  int32_t tile_keys;
  Divisor groups;
  Divisor groups_per_head_group;
  Divisor groups_per_kv_head;
  int32_t query_step;
  int32_t channel_step;

  HEEDFUL_RULE int32_t blocks(int32_t len_q) const { return core::ceil_div(len_q, block_queries); }
  HEEDFUL_RULE int32_t item_queries() const { return query_step != 0 ? query_step : block_queries; }
};

// The planner works out all that follows from the lengths, so a kernel has little to do before its first load.
struct alignas(16) Task {
  int32_t sequence;   // kNone for a CTA that has no work
  int32_t first_row;  // the sequence's start on Q's token axis
  int32_t len_q;
  int32_t len_k;
  int32_t first_query;
  int32_t first_tile;
  int32_t end_tile;       // kMaxTokens for a block's last task, since pages may add a tile to those planned
  int32_t partial_token;  // where a split's partial starts (partials.hpp), or kNone
  core::BlockKeys keys;
  int32_t next;  // the next task of a chain, or kNone

  HEEDFUL_RULE int32_t tiles(int32_t tile_keys) const {
    const core::VisibleKeys& reach = keys.reachable;
    return core::max(core::ceil_div(reach.sinks.size(), tile_keys) + core::ceil_div(reach.window.size(), tile_keys), 1);
  }

  HEEDFUL_RULE int32_t queries(const Tiling& tiling) const {
    return core::min(tiling.block_queries, len_q - first_query);
  }

  // Turns a split of the `visited` tiles into the same share of all tiles.
  HEEDFUL_RULE void spread_from(int32_t visited, int32_t tile_keys) {
    if (visited == tiles(tile_keys)) return;
    const core::TileRange share = core::same_share({first_tile, end_tile - first_tile}, visited, tiles(tile_keys));
    first_tile = share.first;
    if (end_tile != core::kMaxTokens) end_tile = share.first + share.count;
  }

  // Makes this task split number `own` of `splits` equal ones.
  HEEDFUL_RULE void take_equal_split(int32_t own, int32_t splits, int32_t tile_keys) {
    const int32_t each = tiles(tile_keys) / splits;
    const int32_t longer = tiles(tile_keys) - (each * splits);
    first_tile = (own * each) + core::min(own, longer);
    if (own + 1 < splits) end_tile = first_tile + each + (own < longer ? 1 : 0);
  }
};

// Returns the task that has all of a block's tiles.
HEEDFUL_RULE Task whole_task(const core::MaskRules& rules, const Tiling& tiling, int32_t sequence, int32_t first_row,
                             int32_t len_q, int32_t len_k, int32_t block) {
  Task task{sequence, first_row, len_q, len_k, block * tiling.block_queries, 0, core::kMaxTokens, kNone, {}, kNone};
  task.keys = core::with_simplified(rules, [&](const core::MaskRules& simplified) {
    return core::block_keys(simplified, task.first_query, task.queries(tiling), len_q, len_k);
  });
  return task;
}

// Returns a task of a shared prefix (prefixes.hpp). Its rows count along the stacked queries, and its `partial_token`
// is the number of its split among each sequence's.
HEEDFUL_RULE Task shared_task(int32_t first_query, int32_t queries, core::KeyRange keys, int32_t split) {
  return {0, first_query, queries, keys.end, 0, 0, core::kMaxTokens, split, {{{}, keys}, keys}, kNone};
}

// A plan serves layers whose rows and left padding differ, so each call looks them up. Returns false if the planned
// keys would leave the cache; the combine kernel then poisons the sequence.
HEEDFUL_RULE bool locate_keys(core::WorkItem& item, const core::Batching& batching) {
  const int32_t sequence = item.sequence;
  item.slots = {sequence, 0, batching.k_slots};
  if (batching.cu_seqlens_k) item.slots = {0, batching.cu_seqlens_k[sequence], item.len_k};
  if (batching.cache_rows) item.slots.outer = batching.cache_rows[sequence];
  item.leftpad = batching.leftpad_k ? batching.leftpad_k[sequence] : 0;
  return (item.slots.outer | item.slots.start | item.leftpad) >= 0 && item.slots.outer < batching.k_rows &&
         int64_t{item.slots.start} + item.leftpad + item.len_k <= batching.k_slots;
}

// Fills in all of an item but its keys.
HEEDFUL_RULE void assign_rows(core::WorkItem& item, const core::Batching& batching, const Tiling& tiling,
                              const Task& task, int32_t group) {
  const int32_t step = tiling.groups_per_head_group.remainder(group);
  item.sequence = task.sequence;
  item.first_query = task.first_query + (step * tiling.query_step);
  item.first_head = tiling.groups_per_head_group.quotient(group) * tiling.packing.heads;
  item.kv_head = tiling.groups_per_kv_head.quotient(group);
  item.first_channel = step * tiling.channel_step;
  item.rows = {batching.cu_seqlens_q ? 0 : task.sequence, task.first_row, task.len_q};
  item.len_q = task.len_q;
  item.len_k = task.len_k;
  item.poisoned = 0;
  item.partial_token = task.partial_token == kNone ? kNone : task.partial_token + (step * tiling.query_step);
}

// Tiles start at multiples of `key_grid` slots. `tile_keys` is the tiling's, but a constant here.
HEEDFUL_RULE void make_item(core::WorkItem& item, const core::Problem& problem, const Tiling& tiling, const Task& task,
                            int32_t group, int32_t key_grid, int32_t tile_keys) {
  assign_rows(item, problem.batching, tiling, task, group);
  item.first_window = core::first_window_of(item, problem.rules);
  const bool has_keys = locate_keys(item, problem.batching);
  core::assign_keys(item, task.keys, key_grid, tile_keys);
  const int32_t tiles = core::min(task.end_tile, item.tiles.count()) - task.first_tile;
  core::keep_tiles(item, {task.first_tile, tiles}, tile_keys);
  if (!has_keys || tiles <= 0) core::give_hidden_tile(item);
}

}  // namespace heedful::plan
