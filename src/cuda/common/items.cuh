// How an attention kernel comes by its items.
//
// Attention kernels trust the plan, and check only the pages that they read. All other index data is checked by the
// combine kernel that follows them, while it waits.
#pragma once

#include "cuda/common/call.hpp"
#include "cuda/common/record_fault.cuh"
#include "cuda/common/shared_counter.cuh"
#include "cuda/common/warp_plan.cuh"
#include "cuda/tile/gather.cuh"
#include "cuda/tile/rows.cuh"
#include "plan/listed_keys.hpp"

namespace heedful::gpu {

// The combine kernel reads index data at once, so the inputs must be ready before it starts. A known predecessor has
// already waited for them.
HEEDFUL_DEVICE void wait_for_inputs(const Call& call) {
  if (call.predecessor == Predecessor::kUnknown) arch::pdl_wait();
  arch::pdl_launch_dependents();
}

HEEDFUL_DEVICE void wait_for_cache(const Call& call) {
  if (call.predecessor == Predecessor::kAppend) arch::pdl_wait();
}

// The next kernel waits only for this one, so this one must outlast its predecessor. The last CTA does the waiting,
// since no CTA is queued behind it.
HEEDFUL_DEVICE void outlast_predecessor() {
  if (blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1) arch::pdl_wait();
}

// Only kernels with a queue ask this.
HEEDFUL_DEVICE bool is_void(const Call& call) { return call.is_void != nullptr && arch::uniform(*call.is_void) != 0; }

// Whether such a kernel must wait for its predecessor before it makes an item.
HEEDFUL_DEVICE bool items_read_memory(const Call& call) {
  return call.tasks.table != nullptr || call.tasks.uniform.padded != nullptr || call.problem.batching.cache_rows;
}

// Where a kernel's tasks can come from. A call with key lists never has a WarpPlan.
enum class Tasks : uint8_t { kAny, kPlanned, kListed };

// A cluster's way along its chain, once for each of its groups. The grid has a row for each chain.
template <int kCluster = 1>
struct ChainCursor {
  int32_t task;
  int32_t group;

  static HEEDFUL_DEVICE ChainCursor start() {
    return {static_cast<int32_t>(blockIdx.y), static_cast<int32_t>(blockIdx.x / kCluster)};
  }

  // A whole warp calls this, and the lanes with `writes` fill in the item. After the last, its sequence is plan::kNone.
  // Key tiles start at multiples of `key_grid` slots. Returns whether there is an item.
  template <int kTileKeys, Tasks kTasks = Tasks::kAny>
  HEEDFUL_DEVICE bool make_next(core::WorkItem& item, const Call& call, int32_t key_grid, bool writes) {
    const auto chain = static_cast<int32_t>(blockIdx.y);
    if (task == plan::kNone) *this = {chain, group + static_cast<int32_t>(gridDim.x / kCluster)};
    if (writes) item.sequence = plan::kNone;
    if (group >= call.tasks.tiling.groups.value()) return false;
    plan::Task next;
    if (kTasks == Tasks::kPlanned || arch::comes_first(call.tasks.table != nullptr)) {
      next = call.tasks.table[task];
      if (next.sequence != plan::kNone && next.next != plan::kNone) arch::prefetch_line(call.tasks.table + next.next);
    } else if (kTasks == Tasks::kListed || call.tasks.min_range == 0) {
      next = call.tasks.chained(call.problem.batching,
                                kTasks == Tasks::kListed ? core::MaskRules{} : call.problem.rules, task, kTileKeys);
    } else {
      next = WarpPlan(call.problem, call.tasks, kTileKeys).task(chain, task);
    }
    if (next.sequence == plan::kNone) return false;
    task = next.next;
    if (!writes) return true;
    if constexpr (kTasks == Tasks::kListed) {
      plan::make_listed_item(item, call.problem.batching, call.tasks.tiling, next, group, kTileKeys);
    } else {
      plan::make_item(item, call.problem, call.tasks.tiling, next, group, key_grid, kTileKeys);
    }
    return true;
  }

  // This is for after the last item. A chain with shared tasks looks empty here, and a SharedCursor follows it.
  HEEDFUL_DEVICE bool may_have_shared_tasks(const Call& call) const {
    return call.shared_tasks != nullptr && group < call.tasks.tiling.groups.value();
  }
};

// A cluster's way through a queue.
struct QueueCursor {
  plan::Queue queue;
  uint64_t start_time;

  // One thread calls each of `read`, `join` and `draw`. Items whose lengths the planner cannot know are always drawn.
  template <bool kLengthsAreUnknown = false>
  HEEDFUL_DEVICE void read(const Call& call) {
    if (call.planned_queue == nullptr) {
      queue = call.queue;
    } else {
      queue = *call.planned_queue;
    }
    if (kLengthsAreUnknown) queue.delivery = plan::Delivery::kDrawn;
    if (draws()) start_time = arch::nanoseconds();
  }

  HEEDFUL_DEVICE int32_t items() const { return queue.order.items(); }
  HEEDFUL_DEVICE bool draws() const { return queue.delivery == plan::Delivery::kDrawn && items() > queue.clusters; }
  HEEDFUL_DEVICE bool deals_ahead() const { return queue.delivery == plan::Delivery::kDealtAhead; }

  // This follows the PDL wait, and precedes the first draw.
  HEEDFUL_DEVICE void join(const Call& call) const {
    if (draws()) call.counter->join(items(), start_time);
  }

  // A cluster draws once after each of its items.
  HEEDFUL_DEVICE int32_t draw(const Call& call) const {
    return queue.clusters + call.counter->draw(items(), call.errors);
  }
};

// A queue's first items are made from three reads that depend on each other. Threads that would wait for those ask for
// the later two at once, with a line each.
HEEDFUL_DEVICE void prefetch_first_tasks(const Call& call, int thread) {
  if (call.tasks.table == nullptr) return;
  // Every table has room for a task for each CTA.
  const uint32_t task = thread * (arch::kLineBytes / sizeof(plan::Task));
  if (task < gridDim.x) arch::prefetch_line(call.tasks.table + task);
  const core::Batching& batching = call.problem.batching;
  const int32_t sequence = thread * (arch::kLineBytes / sizeof(int32_t));
  if (batching.cu_seqlens_k && sequence < batching.batch)
    arch::prefetch_line(batching.cu_seqlens_k.data + (sequence * batching.cu_seqlens_k.stride));
}

HEEDFUL_DEVICE int count_live_rows(const core::WorkItem& item, const core::GqaPacking& packing) {
  return min(item.len_q - item.first_query, packing.queries) * packing.heads;
}

HEEDFUL_DEVICE tile::WarpRows rows_from(const Call& call, int first_row) {
  return {call.packing(), call.problem.rules, 0, first_row};
}

// A whole producer warp calls this after it has looked up a tile's pages, and before it marks the tile's stage full.
HEEDFUL_DEVICE void poison(const Call& call, core::WorkItem& item, const core::Fault& fault) {
  if (!__any_sync(arch::kAllLanes, static_cast<bool>(fault))) return;
  record_fault(call.errors, fault);
  item.poisoned = 1;
  __syncwarp();
}

}  // namespace heedful::gpu
