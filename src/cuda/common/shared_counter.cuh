// A counter in the workspace that all blocks of a launch draw from.
//
// The workspace comes uninitialised, and zeroing it first would cost a launch. So the count is kept in a code that
// stray bytes do not have: the word is kZero + count x kStep, which for n draws is a random word's form with odds of n
// / 2^64. The first block to find no count there writes kZero, as does whoever draws last, which saves the next launch
// that step.
#pragma once

#include <cstdint>

#include "cuda/arch/memory.cuh"
#include "cuda/layout.hpp"

namespace heedful::gpu {

class alignas(kCounterBytes) SharedCounter {
 public:
  // Each drawing thread calls this before its first draw. The launch must draw exactly `draws` times in all.
  HEEDFUL_DEVICE void join(int32_t draws) {
    zero_unless([&](uint64_t count) { return count < static_cast<uint64_t>(draws); });
  }

  // Returns 0, 1, 2 and so on. A thread then sees what was written before each earlier draw.
  HEEDFUL_DEVICE int32_t draw(int32_t draws) { return zero_after_last(add(1), draws); }

  // The same without that promise, in a third of the time.
  HEEDFUL_DEVICE int32_t draw_number(int32_t draws) { return zero_after_last(add_unordered(1), draws); }

  // These are also for merge_together.cuh, which counts in another way.
  template <class IsPossible>
  HEEDFUL_DEVICE void zero_unless(IsPossible is_possible) {
    const uint64_t seen = arch::load_relaxed(&word_);
    if (!is_possible(count_in(seen))) atomicCAS(reinterpret_cast<unsigned long long*>(&word_), seen, kZero);
  }
  HEEDFUL_DEVICE uint64_t add(uint64_t amount) { return count_in(arch::add_in_order(&word_, amount * kStep)); }
  HEEDFUL_DEVICE uint64_t add_unordered(uint64_t amount) {
    return count_in(atomicAdd(reinterpret_cast<unsigned long long*>(&word_), amount * kStep));
  }
  HEEDFUL_DEVICE uint64_t read() const { return count_in(arch::load_acquiring(&word_)); }
  HEEDFUL_DEVICE void zero() { word_ = kZero; }

 private:
  static constexpr uint64_t kZero = 0x7FF9FFD1'FFB57F9D;
  static constexpr uint64_t kStep = 0x9E3779B9'7F4A7C15;  // 2^64 over the golden ratio, which spreads the counts evenly
  static constexpr uint64_t kInverseStep = 0xF1DE83E1'9937733D;
  static_assert(kStep * kInverseStep == 1);

  static HEEDFUL_DEVICE constexpr uint64_t count_in(uint64_t word) { return (word - kZero) * kInverseStep; }

  HEEDFUL_DEVICE int32_t zero_after_last(uint64_t count, int32_t draws) {
    const auto drawn = static_cast<int32_t>(count);
    if (drawn == draws - 1) zero();
    return drawn;
  }

  uint64_t word_;
};

static_assert(sizeof(SharedCounter) == kCounterBytes);

}  // namespace heedful::gpu
