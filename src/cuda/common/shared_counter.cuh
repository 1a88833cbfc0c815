// A counter in the workspace that all blocks of a launch draw from.
//
// The workspace comes uninitialised, and zeroing it first would cost a launch. So a 64-bit tag says whether the count
// is live: the first block to find no tag zeroes the count and sets the tag, and whoever draws last removes it. Stray
// bytes equal a tag with odds of 2^-63, and the tags are NaN in every float type, so no real data holds one.
#pragma once

#include <cstdint>

#include "cuda/arch/memory.cuh"
#include "cuda/layout.hpp"

namespace heedful::gpu {

class alignas(16) SharedCounter {
 public:
  // Each drawing thread calls this before its first draw.
  HEEDFUL_DEVICE void join() {
    for (uint64_t tag = arch::load_acquire(&tag_); tag != kLive; tag = arch::load_acquire(&tag_)) {
      if (tag != kStarting && atomicCAS(reinterpret_cast<unsigned long long*>(&tag_), tag, kStarting) == tag) {
        count_ = 0;
        arch::store_release(&tag_, kLive);
        return;
      }
    }
  }

  // Returns 0, 1, 2 and so on. The launch must draw exactly `draws` times in all. A thread then sees what was
  // written before each earlier draw.
  HEEDFUL_DEVICE int32_t draw(int32_t draws) {
    const int32_t drawn = arch::increment_in_order(&count_);
    if (drawn == draws - 1) tag_ = 0;
    return drawn;
  }

 private:
  static constexpr uint64_t kStarting = 0xFFF57FB3'7FC9FFA7;
  static constexpr uint64_t kLive = 0x7FF9FFD1'FFB57F9D;

  uint64_t tag_;
  int32_t count_;
};

static_assert(sizeof(SharedCounter) == kCounterBytes);

}  // namespace heedful::gpu
