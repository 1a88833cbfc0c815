// Rings of buffers in shared memory, which some warps fill and others drain.
#pragma once

#include "cuda/arch/barrier.cuh"

namespace heedful::inline pipeline {

inline constexpr size_t kMostSharedBytes = 227 * 1024;

// After __syncwarp one lane can arrive for its warp. compute-sanitizer's racecheck does not follow that, so a build for
// it has them all arrive.
#ifdef HEEDFUL_EVERY_LANE_ARRIVES
inline constexpr int kArrivingLanes = arch::kWarpThreads;
#else
inline constexpr int kArrivingLanes = 1;
#endif
HEEDFUL_DEVICE bool arrives_for_warp() { return kArrivingLanes > 1 || arch::lane() == 0; }

// A place in a ring of slots, and the parity of the lap.
template <int kSlots>
struct RingCursor {
  uint32_t steps = 0;  // within two laps

  // Comparing is quicker than dividing by three.
  HEEDFUL_DEVICE uint32_t parity() const { return steps >= kSlots ? 1 : 0; }
  HEEDFUL_DEVICE uint32_t slot() const { return steps >= kSlots ? steps - kSlots : steps; }
  HEEDFUL_DEVICE void advance() { steps = steps == (2 * kSlots) - 1 ? 0 : steps + 1; }
  HEEDFUL_DEVICE uint32_t previous_slot() const { return slot() == 0 ? kSlots - 1 : slot() - 1; }
  HEEDFUL_DEVICE RingCursor advanced(uint32_t count) const { return {(steps + count) % (2 * kSlots)}; }
};

// One buffer's hand-over.
struct Handover {
  arch::Barrier loaded;    // loaders -> consumers
  arch::Barrier consumed;  // consumers -> loaders

  HEEDFUL_DEVICE void init(int loaded_arrivals, int consumed_arrivals) {
    loaded.init(loaded_arrivals);
    consumed.init(consumed_arrivals);
  }
};

// A warp's arrival on a buffer's `consumed`. In a pair, both blocks' loaders write the buffer, so both are told.
HEEDFUL_DEVICE void release(arch::Barrier& consumed, int cluster) {
  if (arch::lane() < cluster) consumed.arrive_in_block(arch::lane());
}

}  // namespace heedful::inline pipeline
