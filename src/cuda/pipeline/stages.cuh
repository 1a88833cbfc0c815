// The stages of a pipeline: buffers in shared memory, which producer warps fill and consumer warps drain.
#pragma once

#include "cuda/arch/barrier.cuh"

namespace heedful::inline pipeline {

inline constexpr size_t kMaxSharedBytes = 227 * 1024;

// After __syncwarp one lane can arrive for its warp. compute-sanitizer's racecheck does not follow that, so a build for
// it has them all arrive.
#ifdef HEEDFUL_EVERY_LANE_ARRIVES
inline constexpr int kArrivingLanes = arch::kWarpThreads;
#else
inline constexpr int kArrivingLanes = 1;
#endif
HEEDFUL_DEVICE bool arrives_for_warp() { return kArrivingLanes > 1 || arch::lane() == 0; }

// A stage's index and its barriers' phase, as in CUTLASS's PipelineState.
template <int kStages>
struct PipelineState {
  uint32_t steps = 0;  // counts modulo 2 x kStages

  // These functions compare, which is quicker than dividing by a kStages of three.
  HEEDFUL_DEVICE uint32_t phase() const { return steps >= kStages ? 1 : 0; }
  HEEDFUL_DEVICE uint32_t index() const { return steps >= kStages ? steps - kStages : steps; }
  HEEDFUL_DEVICE void advance() { steps = steps == (2 * kStages) - 1 ? 0 : steps + 1; }
  HEEDFUL_DEVICE uint32_t previous_index() const { return index() == 0 ? kStages - 1 : index() - 1; }
  HEEDFUL_DEVICE PipelineState advanced(uint32_t count) const { return {(steps + count) % (2 * kStages)}; }
};

// The two mbarriers of one stage.
struct StageBarriers {
  arch::Barrier full;   // producers -> consumers
  arch::Barrier empty;  // consumers -> producers

  HEEDFUL_DEVICE void init(int full_arrivals, int empty_arrivals) {
    full.init(full_arrivals);
    empty.init(empty_arrivals);
  }
};

// A warp arrives on a stage's `empty`. With multicast, the producers of both CTAs write the stage, so both are told.
HEEDFUL_DEVICE void release(arch::Barrier& empty, int cluster) {
  if (arch::lane() < cluster) empty.arrive_in_cta(arch::lane());
}

}  // namespace heedful::inline pipeline
