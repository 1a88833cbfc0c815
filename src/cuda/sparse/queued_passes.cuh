// The passes over key lists in an MLA kernel: one beside each item of its queue.
#pragma once

#include "cuda/pipeline/item_queue.cuh"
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

  // Amends the item in a stage of the queue, as pipeline::KeepItem describes.
  template <int kTileKeys>
  HEEDFUL_DEVICE bool amend(const Call& call, const gpu::Call& scheduled, core::WorkItem& item, ptrdiff_t stage) {
    if (item.sequence == plan::kNone) return true;
    const int32_t next = passes_[stage].take<kTileKeys>(call, scheduled, item, done_);
    if (arch::lane() == 0) done_ = next;
    return next == 0;
  }

 private:
  ListedPass passes_[kItemStages];
  int32_t done_;  // the queries of the scheduled item that earlier passes have taken
};

}  // namespace heedful::sparse
