// The compiler's vector types at this instruction set's width, and operations across their lanes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "core/portable.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

inline constexpr int kLanes = HEEDFUL_LANES;
inline constexpr int kVectorRegisters = HEEDFUL_VECTOR_REGISTERS;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

template <class Vector = Floats>
HEEDFUL_RULE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
HEEDFUL_RULE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

template <class To, class From>
HEEDFUL_RULE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

// Subtracting zero, unlike adding it, changes no float, so this is one broadcast.
HEEDFUL_RULE Floats splat(float value) { return value - Floats{}; }

// A load that stays one load. GCC would fold it into each of two FMAs that use it, and run out of load ports.
HEEDFUL_RULE Floats load_once(const float* from) {
  Floats x = load(from);
#if defined(__AVX2__) && HEEDFUL_LANES == 8
  asm("" : "+x"(x));
#endif
  return x;
}

// `b` where either is NaN.
HEEDFUL_RULE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

HEEDFUL_RULE Floats magnitude(Floats x) { return bits_as<Floats>(bits_as<Words>(x) & 0x7FFFFFFFU); }

using LaneSequence = std::make_integer_sequence<int, kLanes>;

template <int... Lane>
HEEDFUL_RULE Ints lane_numbers(std::integer_sequence<int, Lane...> /*lanes*/) {
  return Ints{Lane...};
}

// first, first + 1, ...
HEEDFUL_RULE Ints count_from(int32_t first) { return lane_numbers(LaneSequence{}) + first; }

// Seen as a matrix of two rows, `a` and `b` have each 2 x 2 square of `Distance`-lane pieces transposed.
template <int Distance, int... Lane>
HEEDFUL_RULE void exchange(Floats& a, Floats& b, std::integer_sequence<int, Lane...> /*lanes*/) {
  const Floats low = __builtin_shufflevector(a, b, ((Lane & Distance) != 0 ? kLanes + Lane - Distance : Lane)...);
  b = __builtin_shufflevector(a, b, ((Lane & Distance) != 0 ? kLanes + Lane : Lane + Distance)...);
  a = low;
}

template <int Distance = kLanes / 2>
HEEDFUL_RULE void transpose(std::array<Floats, kLanes>& rows) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if ((row & Distance) == 0) exchange<Distance>(rows[row], rows[row + Distance], LaneSequence{});
  }
  if constexpr (Distance > 1) transpose<Distance / 2>(rows);
}

// kLanes rows of kLanes floats, transposed.
HEEDFUL_RULE std::array<Floats, kLanes> load_transposed(const float* from, int64_t stride) {
  std::array<Floats, kLanes> rows;
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) rows[row] = load(from + (row * stride));
  transpose(rows);
  return rows;
}

// Lane i of the result is the sum of the lanes of rows[i]. Overwrites the kLanes rows.
template <int Distance = kLanes / 2>
HEEDFUL_RULE Floats sum_each(Floats* rows) {
#pragma GCC unroll 16
  for (int row = 0; row < Distance; ++row) {
    exchange<Distance>(rows[row], rows[row + Distance], LaneSequence{});
    rows[row] += rows[row + Distance];
  }
  if constexpr (Distance > 1) return sum_each<Distance / 2>(rows);
  return rows[0];
}

// Every lane of the result is `combine` over all lanes.
template <int Distance = kLanes / 2, class Combine>
HEEDFUL_RULE Floats across_lanes(Floats x, Combine combine) {
  Floats other = x;
  exchange<Distance>(x, other, LaneSequence{});
  if constexpr (Distance > 1) return across_lanes<Distance / 2>(combine(x, other), combine);
  return combine(x, other);
}

}  // namespace heedful::cpu::HEEDFUL_ISA
