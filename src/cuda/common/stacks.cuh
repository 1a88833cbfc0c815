// How a kernel that follows chains runs a shared task (plan/prefixes.hpp).
//
// A plan serves layers whose pages and options differ from its own. So the task becomes one item, a *stack*, only where
// this layer's table gives all of its queries the same pages. Otherwise each of its sequences gets an ordinary item
// over the task's keys, which leaves the same partials.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/common/call.hpp"
#include "cuda/tile/rows.cuh"

namespace heedful::gpu {

// A stack's rows have no `outer`, and their tokens count along Call::stacked.
HEEDFUL_DEVICE bool is_stack(const core::WorkItem& item) { return __builtin_expect(item.rows.outer < 0, 0); }

// Only with kStacks can the item be a stack.
template <bool kStacks>
HEEDFUL_DEVICE core::CachePlace query_place(const Call& call, const core::WorkItem& item, const tile::Row& row) {
  if (!kStacks || !is_stack(item)) return {item.rows.outer, row.out_token};
  const plan::StackedQuery& query = call.stacked[row.out_token];
  return {call.problem.batching.cu_seqlens_q ? 0 : query.sequence, query.row};
}

// A warp or a whole CTA, of kThreads, calls this.
template <int kThreads>
HEEDFUL_DEVICE bool pages_agree(const Call& call, const plan::Task& task, int32_t tile_keys) {
  constexpr int kAtOnce = 8;
  static_assert(plan::kMaxStackQueries <= arch::kWarpThreads);
  const core::Batching& batching = call.problem.batching;
  const int32_t sequence = call.stacked[task.first_row + min(arch::lane(), task.len_q - 1)].sequence;
  const int32_t table_row = batching.cache_rows ? batching.cache_rows[sequence] : sequence;
  if (__any_sync(arch::kAllLanes, table_row < 0 || table_row >= batching.k_rows) || task.len_k > batching.k_slots)
    return false;
  const int32_t begin = task.keys.common.begin;
  const int32_t last = core::page_column(batching, begin + (task.end_tile * tile_keys) - 1);
  int32_t differences = 0;
#pragma unroll 1
  for (int32_t first = core::page_column(batching, begin + (task.first_tile * tile_keys)); first <= last;
       first += kThreads) {
    const int32_t column = first + min(static_cast<int32_t>(threadIdx.x % kThreads), last - first);
    const auto page_of = [&](int lane) {
      return batching.page_table.at(__shfl_sync(arch::kAllLanes, table_row, lane), column);
    };
    const int32_t page = page_of(0);
#pragma unroll 1
    for (int done = 0; done < task.len_q; done += kAtOnce) {
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) differences |= page ^ page_of(done + step);
    }
  }
  const bool differs = differences != 0;
  return (kThreads == arch::kWarpThreads ? __any_sync(arch::kAllLanes, differs) : __syncthreads_or(differs)) == 0;
}

// A CTA's way along a chain with shared tasks, once for each of its groups. Its range of own keys follows those.
struct SharedCursor {
  int32_t task;
  int32_t group;
  int32_t done;  // of a shared task's queries, or kOwnKeys after the last of those

  static HEEDFUL_DEVICE SharedCursor start() { return {kFirst, static_cast<int32_t>(blockIdx.x), 0}; }

  // A warp or a whole CTA, of kThreads, calls this, and the threads with `writes` fill in the item. Returns false after
  // the last.
  template <int kTileKeys, int kThreads>
  HEEDFUL_DEVICE bool make_next(core::WorkItem& item, const Call& call, int32_t key_grid, bool writes) {
    const auto chain = static_cast<int32_t>(blockIdx.y);
    if (task == plan::kNone && done == 0) {
      done = kOwnKeys;
      if (call.shared_tasks[chain].sequence != plan::kNone) task = kFirst;
    }
    if (task == plan::kNone) *this = {kFirst, group + static_cast<int32_t>(gridDim.x), 0};
    if (group >= call.tasks.tiling.groups.value()) return false;
    const plan::Task* const first = call.shared_tasks + (done == kOwnKeys ? 0 : call.tasks.chains);
    plan::Task next = task == kFirst ? first[chain] : (done == kOwnKeys ? call.tasks.table : first)[task];
    if (next.sequence == plan::kNone) return false;
    bool stacks = false;
    if (done != kOwnKeys) {
      const plan::StackedQuery query = call.stacked[next.first_row + done];
      const int32_t all = next.len_q;
      stacks = done == 0 && call.may_stack && pages_agree<kThreads>(call, next, kTileKeys);
      const int32_t queries = stacks ? all : min(query.len_q - query.query, all - done);
      if (!stacks) next = alone(next, query, queries);
      next.sequence = query.sequence;
      done = done + queries == all ? 0 : done + queries;
    } else if (next.next != plan::kNone) {
      arch::prefetch_line(call.tasks.table + next.next);
    }
    if (done <= 0) task = next.next;
    if (!writes) return true;
    plan::make_item(item, call.problem, call.tasks.tiling, next, group, key_grid, kTileKeys);
    if (stacks) make_stack(item);
    return true;
  }

 private:
  static constexpr int32_t kFirst = -2;  // the chain's first task of its kind
  static constexpr int32_t kOwnKeys = -1;

  // Returns the task of one sequence's queries. They look like the end of a shorter sequence, with the same positions.
  static HEEDFUL_DEVICE plan::Task alone(plan::Task task, const plan::StackedQuery& first, int32_t queries) {
    task.first_row = first.row - first.query;
    task.first_query = first.query;
    task.len_q = first.query + queries;
    task.len_k = first.len_k - (first.len_q - task.len_q);
    task.partial_token = first.partial_token + (task.partial_token * first.len_q);
    return task;
  }

  // A stack's queries lie beyond all keys, so no rule hides any.
  static HEEDFUL_DEVICE void make_stack(core::WorkItem& item) {
    item.rows.outer = plan::kNone;
    item.first_window = {-core::kMaxSlide, item.len_k};
    item.len_k = core::kMaxTokens;
  }
};

}  // namespace heedful::gpu
