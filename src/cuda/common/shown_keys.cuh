// What a mask or bias that varies only by key does to some of a sequence's keys.
#pragma once

#include "core/visibility.hpp"
#include "cuda/arch/thread.cuh"

namespace heedful::gpu {

struct ShownKeys {
  int32_t begin = core::kMaxTokens;  // This and `end` bound the keys that it does not hide.
  int32_t end = 0;
  int32_t unchanged = 0;  // how many keys' scores it leaves alone

  HEEDFUL_DEVICE void add(const ShownKeys& other) {
    *this = {min(begin, other.begin), max(end, other.end), unchanged + other.unchanged};
  }

  HEEDFUL_DEVICE core::KeyRange range() const { return {min(begin, end), end}; }
  // Whether lengths could do the same.
  HEEDFUL_DEVICE bool is_padding() const { return unchanged == range().size(); }
};

}  // namespace heedful::gpu
