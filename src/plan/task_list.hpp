// A kernel's tasks: a table that the planner has written, or a formula where the host knows the lengths.
#pragma once

#include <cstdint>

#include "plan/item_order.hpp"
#include "plan/partials.hpp"
#include "plan/task.hpp"

namespace heedful::plan {

// A sequence whose mask shows the same run of keys to all of its rows.
struct alignas(16) PaddedSequence {
  int32_t index;
  core::KeyRange shown;

  HEEDFUL_RULE void apply_to(Task& task) const {
    task.sequence = index;
    task.keys = {core::overlap(task.keys.reachable, shown), core::overlap(task.keys.common, shown)};
  }
};

// In a uniform batch every block has the same number of splits. A sequence's tasks start with its longest block, and
// splits that read the same keys are neighbours.
struct UniformTasks {
  Divisor blocks;
  Divisor per_sequence;
  int32_t splits;
  bool ascends;                  // The last block sees no more keys than the others, and may have fewer queries.
  const PaddedSequence* padded;  // if not null, the sequences in the order in which a queue takes them

  HEEDFUL_RULE int32_t block_of(int32_t number) const {
    return ascends ? blocks.remainder(number) : blocks.value() - 1 - blocks.remainder(number);
  }

  HEEDFUL_RULE CombineSlice slice(const core::Batching& batching, const Tiling& tiling, int32_t sequence,
                                  int32_t number) const {
    const int32_t first_query = block_of(number) * tiling.block_queries;
    const int32_t first_token = splits == 1 ? 0 : ((sequence * batching.q_tokens) + first_query) * splits;
    const int32_t queries = core::min(tiling.block_queries, batching.q_tokens - first_query);
    return {sequence, first_query, queries, first_token, splits, blocks.quotient(number), splits};
  }

  HEEDFUL_RULE Task task(const core::Batching& batching, const core::MaskRules& rules, const Tiling& tiling,
                         int32_t sequence, int32_t number, int32_t tile_keys) const {
    Task task = whole_task(rules, tiling, sequence, 0, batching.q_tokens, batching.max_len_k, block_of(number));
    if (splits == 1) return task;
    const CombineSlice own = slice(batching, tiling, sequence, number);
    task.take_equal_split(own.own, splits, tile_keys);
    task.partial_token = own.first_token + (own.own * own.queries);
    return task;
  }
};

// How a queue's items reach the clusters.
enum class Delivery : uint8_t {
  kDrawn,  // A cluster takes the next from an atomic counter.
  kDealt,  // They go round the clusters, forwards and backwards in turn.
  // The same, and none has several segments. A cluster can then work out several items at once, a lane for each.
  kDealtAhead,
};

// The items of a kernel whose clusters take them from a queue.
struct Queue {
  ItemOrder order;
  int32_t clusters;  // any others exit at once, to make room for the kernel of the steps
  Delivery delivery;

  // Returns a cluster's item number `round`, or an index past the last item. A cluster's first item is never drawn.
  HEEDFUL_RULE int32_t dealt(int32_t cluster, int32_t round) const {
    if (cluster >= clusters) return order.items();
    return (round * clusters) + (round % 2 == 0 ? cluster : clusters - 1 - cluster);
  }
};

// The MaskRules that a kernel has code for. A window may be causal, but has no sink tokens or chunks.
enum class Rules : uint8_t { kNothing, kWindow, kAll };

inline constexpr int32_t kMaxWarpPlanned = 32;  // sequences

struct TaskList {
  Tiling tiling;
  const Task* table;  // null for a uniform batch, and with `min_range`
  UniformTasks uniform;
  int32_t chains;     // task c starts chain c
  int32_t min_range;  // if not 0, the kernels plan for themselves (cuda/common/warp_plan.cuh), with so many tiles or
                      // more to a chain

  // For a uniform batch, whose tasks the chains take in turn.
  HEEDFUL_RULE Task chained(const core::Batching& batching, const core::MaskRules& rules, int32_t index,
                            int32_t tile_keys) const {
    Task task = uniform.task(batching, rules, tiling, uniform.per_sequence.quotient(index),
                             uniform.per_sequence.remainder(index), tile_keys);
    if (index + chains < batching.batch * uniform.per_sequence.value()) task.next = index + chains;
    return task;
  }

  // For a kernel with a queue. In a uniform batch the order counts the groups of all sequences. Only with kMayBePadded
  // is there code for padded sequences.
  template <Rules kRules, bool kMayBePadded>
  HEEDFUL_RULE void make_queued_item(core::WorkItem& item, const core::Problem& problem, ItemPlace place,
                                     int32_t key_grid, int32_t tile_keys) const {
    core::MaskRules rules = kRules == Rules::kNothing ? core::MaskRules{} : problem.rules;
    if (kRules != Rules::kAll) rules.sink_tokens = rules.chunk = 0;
    Task task;
    if (table != nullptr) {
      task = table[place.task];
    } else {
      task = uniform.task(problem.batching, rules, tiling, tiling.groups.quotient(place.group), place.task, tile_keys);
      if (kMayBePadded && uniform.padded != nullptr) uniform.padded[task.sequence].apply_to(task);
    }
    if (kRules != Rules::kAll) task.keys.reachable.sinks = {};
    make_item(item, problem, tiling, task, tiling.groups.remainder(place.group), key_grid, tile_keys);
  }
};

}  // namespace heedful::plan
