// The AVX-512 instructions that the compiler's vector types do not reach.
#pragma once

#include <immintrin.h>

#include "cpu/kernels/formats.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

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

}  // namespace heedful::cpu::HEEDFUL_ISA
