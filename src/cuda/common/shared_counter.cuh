// An atomic counter in the workspace, shared by the CTAs of a launch. To *draw* is to fetch the count and add one.
//
// The workspace comes uninitialised, and zeroing it first would cost a launch. So the word holds the count plus a hash
// of the launch's %gridid. Stray bytes, and whatever another launch left, pass for one of n counts with odds of n /
// 2^64. The first CTA to find no valid count *opens* the counter at 0, and the last draw *closes* it: it is invalid
// again.
//
// A CUDA graph replays a launch with the same %gridid. If two streams shared the workspace, a replay may therefore find
// a count of its own that was left midway. It then closes the counter too early, and the draws that come late record a
// fault and leave it closed, so the next replay is right. A closed counter holds the time of its closing, so a CTA can
// tell whether this replay or the one before closed it.
#pragma once

#include <cstdint>

#include "cuda/arch/memory.cuh"
#include "cuda/arch/numbers.cuh"
#include "cuda/common/record_fault.cuh"
#include "cuda/layout.hpp"

namespace heedful::gpu {

class alignas(kCounterBytes) SharedCounter {
 public:
  // Each drawing thread calls this before its first draw. The launch must draw exactly `draws` times in all.
  // `start_time` is an early arch::nanoseconds() of this CTA, taken after its PDL wait.
  HEEDFUL_DEVICE void join(int32_t draws, uint64_t start_time) {
    open_unless([&](uint64_t count) { return count < static_cast<uint64_t>(draws); }, start_time);
  }

  // Returns 0, 1, 2 and so on, or `draws` after a fault. A thread then sees what was written before each earlier draw.
  HEEDFUL_DEVICE int32_t draw(int32_t draws, core::Fault* errors) { return close_after_last(add(1), draws, errors); }

  // Like `draw`, but without ordering memory, which takes a third of the time.
  HEEDFUL_DEVICE int32_t draw_number(int32_t draws, core::Fault* errors) {
    return close_after_last(add_unordered(1), draws, errors);
  }

  // The primitives below are public for cooperative_combine.cuh, which counts in another way.
  template <class IsPossible>
  HEEDFUL_DEVICE void open_unless(IsPossible is_possible, uint64_t start_time) {
    const uint64_t seen = arch::load_relaxed(&word_);
    const uint64_t closing_time = seen - zero() - kClosed;
    if (is_possible(seen - zero()) || (closing_time > start_time && closing_time <= arch::nanoseconds())) return;
    atomicCAS(reinterpret_cast<unsigned long long*>(&word_), seen, zero());
  }
  HEEDFUL_DEVICE uint64_t add(uint64_t amount) { return arch::add_in_order(&word_, amount) - zero(); }
  HEEDFUL_DEVICE uint64_t add_unordered(uint64_t amount) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(&word_), amount) - zero();
  }
  HEEDFUL_DEVICE uint64_t read() const { return arch::load_acquiring(&word_) - zero(); }
  HEEDFUL_DEVICE void close() { word_ = zero() + kClosed + arch::nanoseconds(); }
  HEEDFUL_DEVICE void close_with_fault(core::Fault* errors) {
    record_fault(errors, {core::FaultKind::kSharedWorkspace});
    close();
  }

 private:
  static constexpr uint64_t kClosed = uint64_t{1} << 63U;

  static HEEDFUL_DEVICE uint64_t zero() { return arch::grid_id() * arch::kGoldenRatio; }

  HEEDFUL_DEVICE int32_t close_after_last(uint64_t count, int32_t draws, core::Fault* errors) {
    if (count >= static_cast<uint64_t>(draws)) {
      close_with_fault(errors);
      return draws;
    }
    const auto drawn = static_cast<int32_t>(count);
    if (drawn == draws - 1) close();
    return drawn;
  }

  uint64_t word_;
};

static_assert(sizeof(SharedCounter) == kCounterBytes);

}  // namespace heedful::gpu
