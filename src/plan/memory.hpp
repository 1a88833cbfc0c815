// The one allocator of a GPU call's plan and workspace.
//
// Every size is a closed form of the call's shapes, whichever kernels run, and never falls as a shape grows. So memory
// that serves a call also serves any call with fewer or shorter sequences.
#pragma once

#include <cstddef>
#include <cstdint>

#include "plan/partials.hpp"
#include "plan/planned_sequence.hpp"
#include "plan/prefixes.hpp"
#include "plan/task_list.hpp"

namespace heedful::plan {

// No kernel's items and tiles are smaller, but that under key lists an item may have one query.
inline constexpr int32_t kMinKernelRows = 16;
inline constexpr int32_t kMinTileKeys = 16;

// Whether the tasks depend on data that only the device can read.
inline bool needs_plan(const core::Problem& problem) {
  return !problem.batching.uniform() || problem.scheduling.splits_per_sequence || problem.scheduling.plans_itself;
}

// Whether a plan has room for shared prefixes. Its layers agree on that, though they may differ in their pages.
inline bool may_share(const core::Problem& problem) {
  const core::Batching& batching = problem.batching;
  return batching.batch > 1 && batching.seqlens_k && !batching.leftpad_k && problem.scheduling.planner_chooses_splits();
}

// A call with no plan seeks none, since the search would delay every layer.
inline bool seeks_prefixes(const core::Problem& problem) {
  return may_share(problem) && problem.batching.page_size != 0 && problem.scheduling.plan != nullptr;
}

int64_t max_blocks(const core::Batching& batching, int32_t block_queries);

// These two limit the splits that the planner may choose: those of each kernel, and the partials of the whole call.
inline int32_t max_split_tasks(int32_t sms) { return 4 * sms; }
int32_t partial_budget_tokens(const core::Problem& problem, int32_t sms);

// The partials that shared prefixes may add.
int32_t sharing_budget_tokens(const core::Problem& problem, int32_t sms);

// Rows with no query are filled in slices of so many tokens.
inline int32_t empty_slice_tokens(const core::Shape& shape) { return core::max(128 / shape.heads, 1); }

// The planner's notes on one block of queries.
struct BlockRecord {
  int64_t position;  // the tiles of all blocks before it; after sorting, its first task's place in the table
  int32_t sequence;
  int32_t tiles;
  int32_t splits;
  int32_t first_task;  // the tasks of all blocks before it
  int32_t first_slice;
  int32_t first_token;
};

// The planner's notes on one sequence, while it seeks prefixes (prefix_search.hpp).
struct Sharer {
  struct Totals {
    int32_t first;  // sequence
    int32_t end;    // of the keys that all members have in common
    int32_t members;
    int32_t queries;
    int32_t prefix;  // kNone if those keys are not worth sharing
  };

  int32_t table_row;
  int32_t end;     // of the keys that it could share
  int32_t agreed;  // the keys that it has in common with its branch
  int32_t branch;  // the first sequence of its group in the round before
  int32_t page;    // of key `agreed`
  int32_t group;   // the sequence that holds its group's totals, or kNone
  float saving;
  Totals totals;
  int32_t slots[2];  // NOLINT(modernize-avoid-c-arrays): of the hash table that finds the groups
  int32_t padding;   // an odd number of words spreads the sequences over the banks of shared memory

  HEEDFUL_RULE bool is_active() const { return agreed < end; }
};

struct PlanHeader {
  Queue queue;
  alignas(8) int32_t slices;
  int32_t has_sharers;
};

// Hands out regions that start on L2 lines, since rows that straddle lines slow TMA down by 7% of a prefill.
class Allocator {
 public:
  static constexpr size_t kLineBytes = 128;

  // `memory` may be null, to learn the size.
  explicit Allocator(const void* memory)
      : start_(core::round_up(reinterpret_cast<uintptr_t>(memory), uintptr_t{kLineBytes})) {}

  template <class T, class Count>
  T* take(Count count) {
    const uintptr_t address = start_ + used_;
    used_ += core::round_up(static_cast<size_t>(count) * sizeof(T), kLineBytes);
    return __builtin_bit_cast(T*, address);
  }

  // The size allows for memory at any address.
  size_t bytes() const { return used_ + kLineBytes; }

 private:
  uintptr_t start_;
  size_t used_ = 0;
};

struct PlanMemory {
  struct List {
    Task* tasks;
    int32_t* first_blocks;  // this and `blocks` are the planner's scratch
    BlockRecord* blocks;
  };

  struct Sharing {
    // Task c starts the own keys of a chain c that has shared tasks. All shared tasks follow those, headed by each
    // chain's first. This is null without room for prefixes.
    Task* tasks;
    StackedQuery* queries;
    int32_t max_queries;
    Prefix* prefixes;  // this and `sharers` are the planner's scratch
    Sharer* sharers;
  };

  PlannedSequence* sequences;
  PlanHeader* header;
  CombineSlice* slices;
  List lists[2];  // NOLINT(modernize-avoid-c-arrays): the device indexes it
  Sharing sharing;
};

// All pointers are null for a call that needs no plan. Only with `shares` is there room for prefixes.
PlanMemory take_plan(Allocator& allocator, const core::Problem& problem, int32_t sms, bool shares);

// The tokens that take_partials makes room for.
int64_t partial_tokens(const core::Problem& problem, int32_t sms);
Partials take_partials(Allocator& allocator, const core::Problem& problem, int32_t sms);

}  // namespace heedful::plan
