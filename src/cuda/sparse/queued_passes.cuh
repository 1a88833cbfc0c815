// The passes over key lists in an MLA kernel: one beside each item of its queue.
#pragma once

#include "cuda/pipeline/item_queue.cuh"
#include "cuda/sparse/found_keys.cuh"
#include "cuda/sparse/listed_keys.cuh"

namespace heedful::sparse {

class QueuedPasses {
 public:
  // The CTA's first warp calls this, and then makes the first item.
  HEEDFUL_DEVICE void init() {
    if (arch::lane() < kItemStages) passes_[arch::lane()].forget_sequence();
    if (arch::lane() == 0) done_ = 0;
    __syncwarp();
  }

  HEEDFUL_DEVICE const ListedPass& operator[](ptrdiff_t stage) const { return passes_[stage]; }

  // What an ItemQueue, whose stages are `items`, does to each item.
  template <int kTileKeys>
  struct Amender {
    QueuedPasses& passes;
    const Call& call;
    const gpu::Call& scheduled;
    const core::WorkItem* items;

    // Both return whether the item is this launch's. The first has little code, and says no if it cannot tell.
    HEEDFUL_DEVICE bool try_to_accept(const core::WorkItem& item) const {
      return pass_of(item).try_to_resolve(call, item.sequence) && pass_of(item).is_taken(call, scheduled, item);
    }
    HEEDFUL_DEVICE bool accept(const core::WorkItem& item) const {
      pass_of(item).template resolve<arch::kWarpThreads>(call, scheduled.errors, item.sequence);
      return pass_of(item).is_taken(call, scheduled, item);
    }

    // Returns false if the same item must come once more.
    HEEDFUL_DEVICE bool amend(core::WorkItem& item) const {
      const int32_t next = pass_of(item).template take<kTileKeys>(call, scheduled, item, passes.done_);
      if (arch::lane() == 0) passes.done_ = next;
      return next == 0;
    }
    HEEDFUL_DEVICE ListedPass& pass_of(const core::WorkItem& item) const { return passes.passes_[&item - items]; }
  };

 private:
  ListedPass passes_[kItemStages];
  int32_t done_;  // the queries of the scheduled item that earlier passes have taken
};

// What key lists add to an MLA kernel's shared memory.
template <int kTileKeys>
struct ListNotes {
  FoundKeys<kTileKeys> found;
  QueuedPasses passes;

  HEEDFUL_DEVICE QueuedPasses::Amender<kTileKeys> amender(const Call& call, const gpu::Call& scheduled,
                                                          const core::WorkItem* items) {
    return {passes, call, scheduled, items};
  }
};

}  // namespace heedful::sparse
