// The queue in shared memory through which one thread of a decode kernel hands items to the CTA's warps.
#pragma once

#include "cuda/common/stream_k_range.cuh"
#include "cuda/pipeline/stages.cuh"

namespace heedful::inline pipeline {

struct ItemQueue {
  static constexpr int kStages = 3;
  using State = PipelineState<kStages>;

  StageBarriers barriers[kStages];  // full: one arrival by the publishing lane; empty: one by each warp
  gpu::DecodeItem items[kStages];

  HEEDFUL_DEVICE void init(int warps) {
    for (StageBarriers& stage : barriers) stage.init(1, warps * kArrivingLanes);
  }

  // One lane calls fill(item). Whole warps call `publish`, `open` and `close`, because after a wait in one lane alone,
  // ptxas stops using uniform registers.
  template <class Fill>
  HEEDFUL_DEVICE void publish(State state, Fill fill) {
    barriers[state.index()].empty.wait(state.phase() ^ 1U);
    if (arch::lane() == 0) {
      fill(items[state.index()]);
      barriers[state.index()].full.arrive();
    }
    __syncwarp();
  }

  // Waits for the next item. Returns null after the last.
  HEEDFUL_DEVICE gpu::DecodeItem* open(State state) {
    barriers[state.index()].full.wait(state.phase());
    gpu::DecodeItem& item = items[state.index()];
    return arch::uniform(item.work.sequence) == gpu::DecodeItem::kNoMore ? nullptr : &item;
  }

  HEEDFUL_DEVICE void close(State& state) {
    __syncwarp();
    if (arrives_for_warp()) barriers[state.index()].empty.arrive();
    state.advance();
  }
};

}  // namespace heedful::inline pipeline
