// How a call with key lists is scheduled. Its work follows the lists' widths and not the sequences' lengths, so the
// route, the planner and the combine kernel are given a stand-in, in which every query sees so many keys.
#pragma once

#include <cstdint>

#include "core/sparsity.hpp"
#include "plan/task.hpp"

namespace heedful::plan {

// A kernel takes the same share of the keys that are really listed, so this count affects only the balance. It follows
// from the lists' widths and not from the batch, which keeps `batch_invariant`.
inline int32_t nominal_keys(const core::Problem& problem) {
  constexpr int64_t kUnlistedKeys = 4096;  // of a dense cache beside an extra one
  const core::Sparsity& sparsity = *problem.sparsity;
  const int64_t first = sparsity.lists ? sparsity.lists.max_keys() : core::min(problem.rules.left + 1, kUnlistedKeys);
  return static_cast<int32_t>(core::clamp<int64_t>(first + sparsity.extra.lists.max_keys(), 1, core::kMaxListedKeys));
}

// The stand-in has the call's queries, and none of the index data that concerns keys. The kernel checks that itself.
inline core::Problem scheduled_for_lists(const core::Problem& problem) {
  const core::Batching& given = problem.batching;
  const int32_t keys = nominal_keys(problem);
  core::Problem scheduled = problem;
  scheduled.batching = {};
  core::Batching& batching = scheduled.batching;
  batching.batch = batching.k_rows = given.batch;
  batching.q_tokens = given.q_tokens;
  batching.max_len_q = given.max_len_q;
  batching.cu_seqlens_q = given.cu_seqlens_q;
  batching.seqlens_q = given.seqlens_q;
  batching.k_slots = batching.max_len_k = keys;
  scheduled.rules = {};
  scheduled.rotary = {};
  scheduled.k_new = scheduled.v_new = {};
  scheduled.scheduling.plan = nullptr;
  return scheduled;
}

// Does for a stand-in what make_item does, in the fewer instructions that its simple keys allow.
HEEDFUL_RULE void make_listed_item(core::WorkItem& item, const core::Batching& batching, const Tiling& tiling,
                                   const Task& task, int32_t group, int32_t tile_keys) {
  assign_rows(item, batching, tiling, task, group);
  const int32_t end_tile = core::min(task.end_tile, core::ceil_div(task.len_k, tile_keys));
  item.tiles = {{}, {{0, task.len_k}, task.first_tile * tile_keys, end_tile - task.first_tile}};
  item.inner = {};
}

}  // namespace heedful::plan
