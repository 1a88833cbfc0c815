// Rings of buffers in shared memory, which some warps fill and others drain.
#pragma once

#include "cuda/arch/barrier.cuh"

namespace heedful::sm90 {

inline constexpr size_t kMostSharedBytes = 227 * 1024;
inline constexpr int kNoMoreItems = -1;  // as WorkItem::sequence

// A place in a ring of slots, and the parity of the lap.
template <int kSlots>
struct RingCursor {
  uint32_t steps = 0;  // within two laps

  HEEDFUL_DEVICE uint32_t slot() const { return steps % kSlots; }
  HEEDFUL_DEVICE uint32_t parity() const { return steps / kSlots; }
  HEEDFUL_DEVICE void advance(uint32_t count = 1) { steps = (steps + count) % (2 * kSlots); }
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

}  // namespace heedful::sm90
