// The tile registers, and the AVX-512 instructions that the compiler's vector types do not reach.
//
// The tile instructions are written out because GCC's intrinsics take no constant expression for a register, and do not
// tell the optimiser that they read memory.
#pragma once

#include <immintrin.h>

#include <array>
#include <cstdint>

#include "cpu/kernels.hpp"
#include "cpu/kernels/formats.hpp"

namespace heedful::cpu::amx {

// While one lives, this thread has eight tiles of kLanes cache lines. Releasing them makes context switches cheaper.
class TileRegisters {
 public:
  TileRegisters() { asm volatile("ldtilecfg %0" : : "m"(kShapes)); }
  ~TileRegisters() { asm volatile("tilerelease"); }
  TileRegisters(const TileRegisters&) = delete;
  TileRegisters& operator=(const TileRegisters&) = delete;

 private:
  struct alignas(kLineBytes) Shapes {
    uint8_t palette;
    std::array<uint8_t, 15> reserved;
    std::array<uint16_t, 16> row_bytes;
    std::array<uint8_t, 16> rows;
  };
  static constexpr Shapes kShapes{1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

template <int Tile>
HEEDFUL_RULE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
HEEDFUL_RULE void load_tile(const void* from, int64_t row_bytes) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(row_bytes) : "memory");
}

// For what will not be read again soon, and should not push the rest out of L1.
template <int Tile>
HEEDFUL_RULE void stream_tile(const void* from, int64_t row_bytes) {
  asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(row_bytes) : "memory");
}

template <int Tile>
HEEDFUL_RULE void store_tile(void* to, int64_t row_bytes) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(Tile), "r"(to), "r"(row_bytes) : "memory");
}

// Sum[i][j] += Left[i][n] . Right[n][j], where each operand is a pair of BF16 numbers. Subnormals count as zero.
template <int Sum, int Left, int Right>
HEEDFUL_RULE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(Left), "i"(Right));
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

}  // namespace heedful::cpu::amx
