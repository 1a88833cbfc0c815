// The AVX-512 instructions that the compiler's vector types do not reach.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "cpu/kernels/exponential.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

using Pairs = uint32_t;  // two BF16 numbers

HEEDFUL_RULE Floats broadcast_quad(const void* from) {
  return _mm512_maskz_broadcast_f32x4(kAllLanes, load<__m128>(from));
}

// A lane for each channel of a cache line of BF16. Of every eight channels, the first four are in `low`.
struct Interleaved {
  Floats low;
  Floats high;
};

// Pairs each BF16 number of `first` with the same channel of `second`.
HEEDFUL_RULE Interleaved interleave(Floats first, Floats second) {
  asm("" : "+v"(first), "+v"(second));  // GCC would load each twice
  const auto a = bits_as<__m512i>(first);
  const auto b = bits_as<__m512i>(second);
  return {bits_as<Floats>(_mm512_unpacklo_epi16(a, b)), bits_as<Floats>(_mm512_unpackhi_epi16(a, b))};
}

// Each lane's upper halves, with that of `first` at the lower address.
HEEDFUL_RULE Words pair_up(Words first, Words second) {
  constexpr __mmask64 kLowerHalves = 0x3333333333333333;
  const auto upper_halves = bits_as<__m512i>((count_from(0) % 4 * 0x0404) + 0x0302);
  return bits_as<Words>(
      _mm512_mask_shuffle_epi8(bits_as<__m512i>(second), kLowerHalves, bits_as<__m512i>(first), upper_halves));
}

// x - floor(x)
HEEDFUL_RULE Floats fraction(Floats x) {
  return _mm512_maskz_reduce_ps(kAllLanes, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

// x times 2 to the floor of `exponent`, or 0 where that is below `least`.
HEEDFUL_RULE Floats scale_by_power(Floats x, Floats exponent, float least) {
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(exponent, splat(least), _CMP_NLT_UQ), x, exponent);
}

// For x <= 0, within 3e-6, and exactly 1 at 0. The exponentials take longer than the products, and P in BF16 has
// no use for the last digits of exp_of_negative.
HEEDFUL_RULE Floats power_of_two(Floats x) {
  const Floats f = fraction(x);
  // A minimax fit of 2^f on [0, 1].
  Floats fit = (f * 0.01342678F) + 0.05224232F;
  fit = (fit * f) + 0.24128027F;
  fit = (fit * f) + 0.69304484F;
  return scale_by_power((fit * f) + 1.0F, x, kMinExponent * core::kLog2E);
}

}  // namespace heedful::cpu::HEEDFUL_ISA
