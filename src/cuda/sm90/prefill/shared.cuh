// The prefill kernel's shared memory, and the barriers through which its warps meet.
#pragma once

#include "cuda/sm90/prefill/config.hpp"
#include "cuda/sm90/ring.cuh"

namespace heedful::sm90::prefill {

using arch::Barrier;
using arch::kWarpgroupWarps;

// Items need no barrier for their release. The scheduler runs one item ahead of the K loader, which is at most `stages`
// tiles ahead of the slowest consumer, which still stores the item before its own: `stages` + 4 slots are never all
// live.
inline constexpr int kItemSlots = 8;

template <Config kConfig>
struct Shared {
  static_assert(kConfig.stages + 4 <= kItemSlots);
  static constexpr int kElementBytes = core::element_bytes(kConfig.type);
  using QueryTile = arch::SwizzledTile<kSlabRows, kConfig.dim * kElementBytes>;
  using KeyTile = arch::SwizzledTile<kConfig.tile_keys, kConfig.dim * kElementBytes>;
  using ValueTile = arch::SwizzledTile<kConfig.tile_keys, kConfig.dim_v * kElementBytes>;

  QueryTile q[kConfig.consumers];
  KeyTile k[kConfig.stages];
  ValueTile v[kConfig.stages];
  // Loaded: one arrival, and the bytes. Consumed: one arrival per reading warp, in either block of a pair.
  Handover q_handover[kConfig.consumers];
  Handover k_handover[kConfig.stages];
  Handover v_handover[kConfig.stages];

  core::WorkItem items[kItemSlots];
  int32_t drawn_index[kItemSlots];
  Barrier item_wanted;                 // K loader -> scheduler: one arrival
  Barrier index_received[kItemSlots];  // a pair's first scheduler -> its second: one arrival, and drawn_index's bytes
  Barrier item_ready[kItemSlots];      // scheduler -> everyone: one arrival

  HEEDFUL_DEVICE void init_barriers(int cluster) {
    for (Handover& handover : q_handover) handover.init(1, kWarpgroupWarps);
    for (Handover& handover : k_handover) handover.init(1, cluster * kConfig.consumers * kWarpgroupWarps);
    for (Handover& handover : v_handover) handover.init(1, cluster * kConfig.consumers * kWarpgroupWarps);
    item_wanted.init(1);
    for (Barrier& barrier : index_received) barrier.init(1);
    for (Barrier& barrier : item_ready) barrier.init(1);
  }
};

// One warp's way through the items that the scheduler publishes.
class ItemReader {
 public:
  // Null after the last.
  template <Config kConfig>
  HEEDFUL_DEVICE const core::WorkItem* next(Shared<kConfig>& shared) {
    shared.item_ready[cursor_.slot()].wait(cursor_.parity());
    const core::WorkItem& item = shared.items[cursor_.slot()];
    cursor_.advance();
    return arch::uniform(item.sequence) == kNoMoreItems ? nullptr : &item;
  }

 private:
  RingCursor<kItemSlots> cursor_;
};

}  // namespace heedful::sm90::prefill
