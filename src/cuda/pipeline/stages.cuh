// Rings of buffers in shared memory, which some warps fill and others drain.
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

// A place in a ring of slots, and the parity of the lap.
template <int kStages>
struct PipelineState {
  uint32_t steps = 0;  // within two laps

  // Comparing is quicker than dividing by three.
  HEEDFUL_DEVICE uint32_t phase() const { return steps >= kStages ? 1 : 0; }
  HEEDFUL_DEVICE uint32_t index() const { return steps >= kStages ? steps - kStages : steps; }
  HEEDFUL_DEVICE void advance() { steps = steps == (2 * kStages) - 1 ? 0 : steps + 1; }
  HEEDFUL_DEVICE uint32_t previous_index() const { return index() == 0 ? kStages - 1 : index() - 1; }
  HEEDFUL_DEVICE PipelineState advanced(uint32_t count) const { return {(steps + count) % (2 * kStages)}; }
};

// One buffer's hand-over.
struct StageBarriers {
  arch::Barrier full;   // loaders -> consumers
  arch::Barrier empty;  // consumers -> loaders

  HEEDFUL_DEVICE void init(int full_arrivals, int empty_arrivals) {
    full.init(full_arrivals);
    empty.init(empty_arrivals);
  }
};

// A warp's arrival on a buffer's `empty`. In a pair, both blocks' loaders write the buffer, so both are told.
HEEDFUL_DEVICE void release(arch::Barrier& empty, int cluster) {
  if (arch::lane() < cluster) empty.arrive_in_cta(arch::lane());
}

}  // namespace heedful::inline pipeline
