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
  // `start_time` is an early arch::nanoseconds() of this CTA.
  HEEDFUL_DEVICE void join(int32_t draws, uint64_t start_time) {
    const uint64_t seen = arch::load_relaxed(&word_);
    const uint64_t closing_time = seen - zero() - kClosed;
    const bool is_open = seen - zero() < static_cast<uint64_t>(draws);
    if (is_open || (closing_time > start_time && closing_time <= arch::nanoseconds())) return;
    atomicCAS(reinterpret_cast<unsigned long long*>(&word_), seen, zero());
  }

  // Returns 0, 1, 2 and so on, or `draws` after a fault.
  HEEDFUL_DEVICE int32_t draw(int32_t draws, core::Fault* errors) {
    const uint64_t count = atomicAdd(reinterpret_cast<unsigned long long*>(&word_), 1) - zero();
    if (count < static_cast<uint64_t>(draws - 1)) return static_cast<int32_t>(count);
    word_ = zero() + kClosed + arch::nanoseconds();
    if (count == static_cast<uint64_t>(draws - 1)) return draws - 1;
    record_fault(errors, {core::FaultKind::kSharedWorkspace});
    return draws;
  }

 private:
  static constexpr uint64_t kClosed = uint64_t{1} << 63U;

  static HEEDFUL_DEVICE uint64_t zero() { return arch::grid_id() * core::kGoldenRatio; }

  uint64_t word_;
};

static_assert(sizeof(SharedCounter) == kCounterBytes);

}  // namespace heedful::gpu
