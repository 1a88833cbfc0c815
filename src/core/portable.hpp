// The macro, constants and arithmetic that let one copy of a function compile for the host and for every GPU.
#pragma once

#include <cstdint>
#include <limits>

// Always inlined: the CPU back end compiles these once per instruction set, and the linker must not mix the copies.
#ifdef __CUDACC__
#define HEEDFUL_RULE __host__ __device__ __forceinline__
#else
#define HEEDFUL_RULE __attribute__((always_inline)) inline
#endif

// This keeps a GPU's compiler from unrolling a loop.
#ifdef __CUDA_ARCH__
#define HEEDFUL_ONE_COPY _Pragma("unroll 1")
#else
#define HEEDFUL_ONE_COPY
#endif

namespace heedful::core {

inline constexpr int32_t kMaxTokens = std::numeric_limits<int32_t>::max();
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLargestFloat = std::numeric_limits<float>::max();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;
// This is 2^64 over the golden ratio. Its multiples spread evenly over 64 bits, which makes it a good hash.
inline constexpr uint64_t kGoldenRatio = 0x9E3779B9'7F4A7C15;

template <class T>
HEEDFUL_RULE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
HEEDFUL_RULE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
HEEDFUL_RULE constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

HEEDFUL_RULE int count_ones(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// `count` must not be negative. Nothing overflows, even at the type's limit.
template <class T>
HEEDFUL_RULE constexpr T ceil_div(T count, T divisor) {
  return count > 0 ? ((count - 1) / divisor) + 1 : 0;
}

template <class T>
HEEDFUL_RULE constexpr T round_up(T count, T divisor) {
  return ceil_div(count, divisor) * divisor;
}

// Finds the last index in 0 .. `last` whose value is at most `limit`. Values must be sorted, and index 0 must qualify.
template <class ValueAt>
HEEDFUL_RULE int32_t last_at_most(int32_t last, int32_t limit, ValueAt value_at) {
  int32_t found = 0;
  while (found < last) {
    const int32_t middle = last - ((last - found) / 2);
    if (value_at(middle) <= limit) {
      found = middle;
    } else {
      last = middle - 1;
    }
  }
  return found;
}

}  // namespace heedful::core
