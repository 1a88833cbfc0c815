// How one thread of a decode kernel hands items to the block's warps.
#pragma once

#include "cuda/common/stretch.cuh"
#include "cuda/pipeline/ring.cuh"

namespace heedful::inline pipeline {

struct ItemRing {
  static constexpr int kSlots = 3;
  using Cursor = RingCursor<kSlots>;

  Handover handovers[kSlots];  // loaded: one arrival by the scheduler; consumed: one by each warp
  gpu::DecodeItem items[kSlots];

  HEEDFUL_DEVICE void init(int warps) {
    for (Handover& handover : handovers) handover.init(1, warps * kArrivingLanes);
  }

  // One lane calls fill(item). All three functions are for whole warps: after a wait in one lane alone, ptxas stops
  // using uniform registers.
  template <class Fill>
  HEEDFUL_DEVICE void publish(Cursor cursor, Fill fill) {
    handovers[cursor.slot()].consumed.wait(cursor.parity() ^ 1U);
    if (arch::lane() == 0) {
      fill(items[cursor.slot()]);
      handovers[cursor.slot()].loaded.arrive();
    }
    __syncwarp();
  }

  // Null after the last.
  HEEDFUL_DEVICE gpu::DecodeItem* open(Cursor cursor) {
    handovers[cursor.slot()].loaded.wait(cursor.parity());
    gpu::DecodeItem& item = items[cursor.slot()];
    return arch::uniform(item.work.sequence) == gpu::DecodeItem::kNoMore ? nullptr : &item;
  }

  HEEDFUL_DEVICE void close(Cursor& cursor) {
    __syncwarp();
    if (arrives_for_warp()) handovers[cursor.slot()].consumed.arrive();
    cursor.advance();
  }
};

}  // namespace heedful::inline pipeline
