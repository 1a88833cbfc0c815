// Vector exp and tanh, within a few units in the last place. NaN gives NaN.
#pragma once

#include "cpu/kernels/formats.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// Below this exp counts as 0. It is 2^-100: no float sum that holds a 1 can tell, and products of such a P with
// ordinary values would be subnormal, which some CPUs compute a hundred times slower.
inline constexpr float kMinExponent = -100.0F * core::kLn2;

// exp(x) = power x (1 + excess), for x from kMinExponent to 0.
struct ExpParts {
  Floats power;
  Floats excess;
};

HEEDFUL_RULE ExpParts exp_parts(Floats x) {
  // Adding this rounds to an integer, and leaves the exponent field of 2 to that power in the low bits.
  constexpr float kRounder = 0x1.8p23F + kFloatBias;
  const Floats rounded = (x * core::kLog2E) + kRounder;
  const Floats f = (x * core::kLog2E) - (rounded - kRounder);
  // A least-squares fit of (2^f - 1) / f at Chebyshev points of [-1/2, 1/2].
  Floats fit = (f * 0.00015395253F) + 0.00133907F;
  fit = (fit * f) + 0.009618263F;
  fit = (fit * f) + 0.055503577F;
  fit = (fit * f) + 0.24022649F;
  fit = (fit * f) + core::kLn2;
  return {bits_as<Floats>(bits_as<Words>(rounded) << kFloatFraction), fit * f};
}

// For x <= 0. Exactly 1 at 0.
HEEDFUL_RULE Floats exp_of_negative(Floats x) {
  const auto [power, excess] = exp_parts(x);
  return x < kMinExponent ? Floats{} : power * (excess + 1.0F);
}

// Through exp(x) - 1, which keeps its relative accuracy near 0, where a softcap's scores mostly are.
HEEDFUL_RULE Floats tanh(Floats x) {
  const auto [power, excess] = exp_parts(larger(splat(kMinExponent), magnitude(x) * -2.0F));
  const Floats less_one = (power * excess) + (power - 1.0F);
  const Floats size = magnitude(less_one / (less_one + 2.0F));
  return bits_as<Floats>(bits_as<Words>(size) | (bits_as<Words>(x) & kSignBit));
}

}  // namespace heedful::cpu::HEEDFUL_ISA
