// How one thread of a decode kernel hands items to the block's warps.
#pragma once

#include "cuda/common/stream_k_range.cuh"
#include "cuda/pipeline/stages.cuh"

namespace heedful::inline pipeline {

struct ItemQueue {
  static constexpr int kStages = 3;
  using State = PipelineState<kStages>;

  StageBarriers barriers[kStages];  // loaded: one arrival by the scheduler; consumed: one by each warp
  gpu::DecodeItem items[kStages];

  HEEDFUL_DEVICE void init(int warps) {
    for (StageBarriers& stage : barriers) stage.init(1, warps * kArrivingLanes);
  }

  // One lane calls fill(item). All three functions are for whole warps: after a wait in one lane alone, ptxas stops
  // using uniform registers.
  template <class Fill>
  HEEDFUL_DEVICE void publish(State cursor, Fill fill) {
    barriers[cursor.index()].empty.wait(cursor.phase() ^ 1U);
    if (arch::lane() == 0) {
      fill(items[cursor.index()]);
      barriers[cursor.index()].full.arrive();
    }
    __syncwarp();
  }

  // Null after the last.
  HEEDFUL_DEVICE gpu::DecodeItem* open(State cursor) {
    barriers[cursor.index()].full.wait(cursor.phase());
    gpu::DecodeItem& item = items[cursor.index()];
    return arch::uniform(item.work.sequence) == gpu::DecodeItem::kNoMore ? nullptr : &item;
  }

  HEEDFUL_DEVICE void close(State& cursor) {
    __syncwarp();
    if (arrives_for_warp()) barriers[cursor.index()].empty.arrive();
    cursor.advance();
  }
};

}  // namespace heedful::inline pipeline
