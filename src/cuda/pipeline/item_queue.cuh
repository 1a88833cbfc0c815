// The queue in shared memory through which one warp of an MLA kernel hands items to the CTA's warps.
#pragma once

#include "cuda/common/items.cuh"
#include "cuda/common/stacks.cuh"
#include "cuda/pipeline/stages.cuh"

namespace heedful::inline pipeline {

inline constexpr int kItemStages = 3;
using ItemQueueState = PipelineState<kItemStages>;

// A kernel with key lists gives the queue a sparse::QueuedPasses::Amender in place of this.
struct KeepItem {};

// kCluster CTAs work on each item. With kShares the kernel takes shared tasks.
template <int kCluster, bool kShares>
struct ItemQueue {
  using State = ItemQueueState;
  using Cursor = gpu::ChainCursor<kCluster>;

  StageBarriers barriers[kItemStages];  // full: one arrival by the publishing lane; empty: one by each warp
  core::WorkItem items[kItemStages];
  Cursor cursor;
  gpu::SharedCursor shared_cursor;
  bool has_first;

  // Whether publish_first has made the first item.
  HEEDFUL_DEVICE bool starts_full() const { return has_first; }

  HEEDFUL_DEVICE void init(int warps) {
    for (StageBarriers& stage : barriers) stage.init(1, warps * kArrivingLanes);
  }

  // All of the CTA's threads call this, after `init`. The barriers can then be used.
  //
  // It has code only for a plan's own tasks, or without kShares for a usual item with key lists. That leaves room for
  // the other warps' among the instructions that a launch prefetches. If that is not enough, `publish` must make the
  // first item too.
  template <int kTileKeys, class Amend = KeepItem>
  HEEDFUL_DEVICE void publish_first(const gpu::Call& call, int32_t key_grid, Amend amend = {}) {
    gpu::wait_for_inputs(call);
    if (arch::warp() == 0) {
      constexpr gpu::Tasks kTasks = kShares ? gpu::Tasks::kPlanned : gpu::Tasks::kListed;
      Cursor from = Cursor::start();
      bool is_made = (!kShares || call.tasks.table != nullptr) &&
                     from.template make_next<kTileKeys, kTasks>(items[0], call, key_grid, arch::lane() == 0);
      if constexpr (!kShares) {
        __syncwarp();
        is_made = is_made && amend.try_to_accept(items[0]);
        if (!is_made || !amend.amend(items[0])) from = Cursor::start();
      }
      if (arch::lane() == 0) {
        cursor = from;
        if (kShares) shared_cursor = gpu::SharedCursor::start();
        has_first = is_made;
      }
    }
    __syncthreads();
    if (threadIdx.x == 0 && starts_full()) barriers[0].full.arrive();
    __syncwarp();
  }

  // Whole warps call `publish`, `open` and `close`, because after a wait in one lane alone, ptxas stops using uniform
  // registers.
  template <int kTileKeys, class Amend = KeepItem>
  HEEDFUL_DEVICE void publish(State state, const gpu::Call& call, int32_t key_grid, Amend amend = {}) {
    barriers[state.index()].empty.wait(state.phase() ^ 1U);
    make_item<kTileKeys>(items[state.index()], call, key_grid, amend);
    if (arch::lane() == 0) barriers[state.index()].full.arrive();
    __syncwarp();
  }

  // Waits for the next item. Returns null after the last.
  HEEDFUL_DEVICE core::WorkItem* open(State state) {
    barriers[state.index()].full.wait(state.phase());
    core::WorkItem& item = items[state.index()];
    return arch::uniform(item.sequence) == plan::kNone ? nullptr : &item;
  }

  HEEDFUL_DEVICE void close(State& state) {
    __syncwarp();
    if (arrives_for_warp()) barriers[state.index()].empty.arrive();
    state.advance();
  }

  // A warp that makes no items runs them through this loop.
  template <class Work>
  HEEDFUL_DEVICE void each(Work work) {
    for (State state;; close(state)) {
      core::WorkItem* const item = open(state);
      if (item == nullptr) return;
      work(*item);
    }
  }

 private:
  template <int kTileKeys>
  HEEDFUL_DEVICE void make_item(core::WorkItem& item, const gpu::Call& call, int32_t key_grid, KeepItem) {
    Cursor from = cursor;
    from.template make_next<kTileKeys>(item, call, key_grid, arch::lane() == 0);
    __syncwarp();
    if (kShares && arch::uniform(item.sequence) == plan::kNone && from.may_have_shared_tasks(call)) {
      gpu::SharedCursor stacks = shared_cursor;
      __syncwarp();
      stacks.make_next<kTileKeys, arch::kWarpThreads>(item, call, key_grid, arch::lane() == 0);
      if (arch::lane() == 0) shared_cursor = stacks;
      __syncwarp();
    }
    if (arch::lane() == 0) cursor = from;
    __syncwarp();
  }

  template <int kTileKeys, class Amend>
  HEEDFUL_DEVICE void make_item(core::WorkItem& item, const gpu::Call& call, int32_t key_grid, Amend amend) {
    for (bool is_ready = false; !is_ready;) {
      Cursor from = cursor;
      const bool exists =
          from.template make_next<kTileKeys, gpu::Tasks::kListed>(item, call, key_grid, arch::lane() == 0);
      __syncwarp();
      if (!exists) return;
      is_ready = amend.accept(item);
      const bool moves_on = !is_ready || amend.amend(item);
      __syncwarp();
      if (moves_on && arch::lane() == 0) cursor = from;
      __syncwarp();
    }
  }
};

}  // namespace heedful::inline pipeline
