// The 16-bit and 8-bit floating-point formats, from their definitions.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace ptxsim {

template <class Storage, int kFractionBits, uint32_t kLargest, bool kHasInfinity>
struct SmallFloat {
  using Bits = Storage;
  static constexpr int kWidth = 8 * sizeof(Bits);

  static float to_float(Bits bits) {
    const uint32_t size = bits & kSizeMask;
    const uint32_t moved = size << (kFloatFractionBits - kFractionBits);
    const auto finite = std::bit_cast<uint32_t>(std::bit_cast<float>(moved) * power_of_two(kFloatBias - kBias));
    const uint32_t special = size > kLargest ? kFloatExponentMask : 0;
    return std::bit_cast<float>(finite | special | (static_cast<uint32_t>(bits >> (kWidth - 1)) << 31U));
  }

  // To nearest, ties to even. A format without infinities always saturates.
  static Bits round(float value, bool saturate = false) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const int own_exponent = static_cast<int>((bits & kFloatExponentMask) >> kFloatFractionBits) - kFloatBias;
    const int exponent = std::clamp(own_exponent, 1 - kBias, kFloatBias);
    const float steps = std::rint(std::fabs(value) * power_of_two(1 - exponent) * power_of_two(kFractionBits - 1));
    const float bounded = steps < power_of_two(kWidth) ? steps : power_of_two(kWidth);
    const auto size = static_cast<uint32_t>(((exponent + kBias - 1) << kFractionBits) + static_cast<int>(bounded));
    const uint32_t limit = kHasInfinity && !saturate ? kLargest + 1 : kLargest;
    return static_cast<Bits>(std::isnan(value) ? kSizeMask : std::min(size, limit) | (bits >> 31U << (kWidth - 1)));
  }

 private:
  static constexpr uint32_t kSizeMask = (1U << (kWidth - 1)) - 1;
  static constexpr int kBias = (1 << (kWidth - kFractionBits - 2)) - 1;
  static constexpr int kFloatBias = 127;
  static constexpr int kFloatFractionBits = 23;
  static constexpr uint32_t kFloatExponentMask = 0x7F800000;

  static float power_of_two(int exponent) {
    return std::bit_cast<float>((exponent + kFloatBias) << kFloatFractionBits);
  }
};

using Float16 = SmallFloat<uint16_t, 10, 0x7BFF, true>;
using BFloat16 = SmallFloat<uint16_t, 7, 0x7F7F, true>;
using E5M2 = SmallFloat<uint8_t, 2, 0x7B, true>;
using E4M3 = SmallFloat<uint8_t, 3, 0x7E, false>;

// Element `index` of those packed in a register, the first in the lowest bits.
template <class Format>
float unpack(uint32_t word, int index) {
  return Format::to_float(static_cast<typename Format::Bits>(word >> (index * Format::kWidth)));
}

template <class Format>
uint32_t pack(float low, float high, bool saturate = false) {
  return Format::round(low, saturate) | (uint32_t{Format::round(high, saturate)} << Format::kWidth);
}

}  // namespace ptxsim
