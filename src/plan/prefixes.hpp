// Shared prefixes: runs of keys that several sequences of a step have on the same pages.
//
// The queries of a prefix's sequences are *stacked*: they become rows of the same items, which read the keys once. Each
// leaves a partial among those of its own sequence, so the combine kernel sees only a sequence with more splits.
#pragma once

#include <cstdint>

#include "core/sharing.hpp"
#include "plan/route.hpp"

namespace heedful::plan {

// A stack's rows have no positions of their own, so RoPE cannot apply to them.
inline bool can_stack(const core::Problem& problem) { return core::scores_alike(problem) && !problem.rotary; }

struct alignas(16) StackedQuery {
  int32_t sequence;
  int32_t row;  // on Q's token axis
  int32_t len_q;
  int32_t partial_token;  // in its sequence's first split
  int32_t query;
  int32_t len_k;
};

// How a prefix's queries fill the items of a kernel: in equal stacks, so that all read its tiles at the same pace.
struct Stacks {
  int32_t count;
  int32_t queries;
  float busy_tile;

  static HEEDFUL_RULE Stacks of(const ListRoute& route, int32_t queries) {
    const int32_t count = core::ceil_div(queries, route.stack_queries);
    const int32_t each = core::ceil_div(queries, count);
    // A kernel's warps divide an item's rows by halves.
    const float share = 2 * each > route.stack_queries ? 1.0F : 0.5F;
    return {count, each, core::max(share * route.stack_tile, route.costs.busy_tile)};
  }
};

// A node of the tree of prefixes. Its keys are whole tiles, which start where its parent's end.
struct Prefix {
  core::KeyRange keys;
  int32_t parent;
  int32_t first_query;  // among the StackedQuery of all prefixes
  int32_t queries;
  int32_t tiles;
  Stacks stacks;
  int32_t splits;
  int32_t first_task;
};

// The splits that a sequence gets from a prefix and its ancestors.
HEEDFUL_RULE int32_t splits_through(const Prefix* prefixes, int32_t prefix) {
  int32_t splits = 0;
  for (; prefix != kNone; prefix = prefixes[prefix].parent) splits += prefixes[prefix].splits;
  return splits;
}

}  // namespace heedful::plan
