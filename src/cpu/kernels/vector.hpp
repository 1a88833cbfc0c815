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
using Quad = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));
using TwoHalfWords = uint16_t __attribute__((vector_size(4 * kLanes)));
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
HEEDFUL_RULE Floats load_once(const void* from) {
  Floats x = load(from);
#if (defined(__AVX2__) && HEEDFUL_LANES == 8) || (defined(__AVX512F__) && HEEDFUL_LANES == 16)
  asm("" : "+v"(x));
#endif
  return x;
}

// Makes the compiler address memory from this pointer. GCC would work out each address near it ahead of a loop, and run
// out of registers.
template <class T>
HEEDFUL_RULE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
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

// The lanes of `b` are numbered after those of `a`. GCC has __builtin_shufflevector only from version 12.
template <int... Lane>
HEEDFUL_RULE Floats shuffle(Floats a, Floats b) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, Ints{Lane...});
#endif
}

template <class Narrow, int... Lane, class Vector>
HEEDFUL_RULE Narrow some_lanes(Vector x) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(x, x, Lane...);
#else
  return Narrow{x[Lane]...};
#endif
}

// Seen as a matrix of two rows, `a` and `b` have each 2 x 2 square of `Distance`-lane pieces transposed.
template <int Distance, int... Lane>
HEEDFUL_RULE void exchange(Floats& a, Floats& b, std::integer_sequence<int, Lane...> /*lanes*/) {
  const Floats low = shuffle<((Lane & Distance) != 0 ? kLanes + Lane - Distance : Lane)...>(a, b);
  b = shuffle<((Lane & Distance) != 0 ? kLanes + Lane : Lane + Distance)...>(a, b);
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

// Adds neighbouring pieces of `Width` lanes. In each `Group` of lanes, the sums from `a` come before those from `b`.
template <int Width, int Group, int... Lane>
HEEDFUL_RULE Floats add_neighbours(Floats a, Floats b, std::integer_sequence<int, Lane...> /*lanes*/) {
  constexpr auto kEven = [](int lane) {
    const int place = lane % Group;
    const int within_half = place % (Group / 2);
    return (place / (Group / 2) * kLanes) + (lane - place) + (within_half / Width * 2 * Width) + (within_half % Width);
  };
  return shuffle<kEven(Lane)...>(a, b) + shuffle<(kEven(Lane) + Width)...>(a, b);
}

// Adds lanes that are `Distance` apart. The sums of `a` take the place of the lower of each, and those of `b` the
// higher.
template <int Distance, int... Lane>
HEEDFUL_RULE Floats fold(Floats a, Floats b, std::integer_sequence<int, Lane...> /*lanes*/) {
  return shuffle<((Lane & Distance) != 0 ? kLanes + Lane : Lane)...>(a, b) +
         shuffle<((Lane & Distance) != 0 ? kLanes + Lane - Distance : Lane + Distance)...>(a, b);
}

inline constexpr int kQuad = 4;  // floats that any instruction set shuffles cheaply

// Each quad of lanes of the result holds the sums of that quad in the four vectors.
HEEDFUL_RULE Floats sum_within_quads(const std::array<Floats, kQuad>& x) {
  const auto add = [](Floats a, Floats b) { return add_neighbours<1, kQuad>(a, b, LaneSequence{}); };
  return add(add(x[0], x[1]), add(x[2], x[3]));
}

// Quad i of the result is the sum of the quads of rows[i], for up to kLanes / kQuad rows.
template <int Rows, int Quads = kLanes / kQuad>
HEEDFUL_RULE Floats sum_across_quads(Floats* rows) {
  if constexpr (Quads == 1) {
    return rows[0];
  } else {
#pragma GCC unroll 2
    for (int row = 0; row < Rows; row += 2) {
      rows[row / 2] = add_neighbours<kQuad, kLanes>(rows[row], rows[core::min(row + 1, Rows - 1)], LaneSequence{});
    }
    return sum_across_quads<core::ceil_div(Rows, 2), Quads / 2>(rows);
  }
}

// Calls use(index, quad) for the first `Count` quads.
template <int Count, int Index = 0, class Use>
HEEDFUL_RULE void each_quad(Floats x, Use use) {
  constexpr int kFirst = Index * kQuad;
  use(Index, some_lanes<Quad, kFirst, kFirst + 1, kFirst + 2, kFirst + 3>(x));
  if constexpr (Index + 1 < Count) each_quad<Count, Index + 1>(x, use);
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
