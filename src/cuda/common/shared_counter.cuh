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

// The launch must draw exactly `draws` times in all.
class alignas(kCounterBytes) SharedCounter {
 public:
  // Each drawing thread calls this before its first draw.
  HEEDFUL_DEVICE void join(int32_t draws) {
    const uint64_t seen = arch::load_relaxed(&word_);
    if (count_in(seen) >= static_cast<uint64_t>(draws))
      atomicCAS(reinterpret_cast<unsigned long long*>(&word_), seen, kZero);
  }

  // Returns 0, 1, 2 and so on. A thread then sees what was written before each earlier draw.
  HEEDFUL_DEVICE int32_t draw(int32_t draws) {
    const auto drawn = static_cast<int32_t>(count_in(arch::add_in_order(&word_, kStep)));
    if (drawn == draws - 1) word_ = kZero;
    return drawn;
  }

 private:
  static constexpr uint64_t kZero = 0x7FF9FFD1'FFB57F9D;
  static constexpr uint64_t kStep = 0x9E3779B9'7F4A7C15;  // 2^64 over the golden ratio, which spreads the counts evenly
  static constexpr uint64_t kInverseStep = 0xF1DE83E1'9937733D;
  static_assert(kStep * kInverseStep == 1);

  static HEEDFUL_DEVICE constexpr uint64_t count_in(uint64_t word) { return (word - kZero) * kInverseStep; }

  uint64_t word_;
};

static_assert(sizeof(SharedCounter) == kCounterBytes);

}  // namespace heedful::gpu
