// Converts a row of BF16 to FP16, scaled by a power of two. Every element down to 2^-31 of the largest stays exact.
#pragma once

#include "cuda/arch/numbers.cuh"

namespace heedful::tile {

// Tracks the largest exponent in a row, which decides the scale.
class RowExponent {
 public:
  HEEDFUL_DEVICE void include(uint4 chunk) {
    for (const uint32_t pair : {chunk.x, chunk.y, chunk.z, chunk.w}) {
      largest_ = max(largest_, max(pair & kExponentBits, (pair << 16U) & kExponentBits));
    }
  }

  HEEDFUL_DEVICE void include_lane(int lane) { largest_ = max(largest_, __shfl_sync(arch::kAllLanes, largest_, lane)); }

  HEEDFUL_DEVICE uint4 to_float16(uint4 chunk) const {
    const float factor = __uint_as_float((2 * kOne) - __float_as_uint(undoing_factor()));
    const auto convert = [&](uint32_t pair) {
      const float2 both = arch::unpack<core::DType::kBFloat16>(pair);
      return arch::pack<core::DType::kFloat16>(both.x * factor, both.y * factor);
    };
    return {convert(chunk.x), convert(chunk.y), convert(chunk.z), convert(chunk.w)};
  }

  HEEDFUL_DEVICE float undoing_factor() const { return __uint_as_float(largest_ - kTopExponent); }

 private:
  static constexpr uint32_t kExponentBits = 0x7F800000;
  static constexpr uint32_t kOne = 0x3F800000;
  static constexpr uint32_t kTopExponent = 14U << 23U;  // the largest element's exponent after scaling

  // This is a float's exponent field. It starts high enough that the scale and its inverse are normal floats.
  uint32_t largest_ = kTopExponent + (1U << 23U);
};

}  // namespace heedful::tile
