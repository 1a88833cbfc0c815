// Vectors of stored numbers to floats and back. This is the only place for intrinsics: they stand in for generic code
// that compilers do not turn into the one right instruction.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/tensor.hpp"
#include "cpu/kernels/vector.hpp"

#if HEEDFUL_LANES == 16 && defined(__AVX512F__)
#define HEEDFUL_AVX512 1
#include <immintrin.h>
#elif HEEDFUL_LANES == 8 && defined(__AVX2__)
#define HEEDFUL_AVX2 1
#include <immintrin.h>
#endif

namespace heedful::cpu::HEEDFUL_ISA {

using core::DType;

inline constexpr uint32_t kSignBit = 0x80000000U;
inline constexpr int32_t kInfinityBits = 0x7F800000;
inline constexpr int kFloatFraction = 23;
inline constexpr int kFloatBias = 127;

// A binary format narrower than float. The codes leave out the sign.
struct SmallFloat {
  int bits;
  int fraction;
  int bias;
  int32_t overflow;  // what too large a number becomes
  int32_t nan;
};
inline constexpr SmallFloat kFloat16{16, 10, 15, 0x7C00, 0x7E00};
inline constexpr SmallFloat kE5M2{8, 2, 15, 0x7B, 0x7F};
inline constexpr SmallFloat kE4M3{8, 3, 7, 0x7E, 0x7F};

// Drops `Dropped` low bits, rounding to nearest even.
template <int Dropped>
HEEDFUL_RULE Words round_off(Words bits) {
  return (bits + ((1U << (Dropped - 1)) - 1) + ((bits >> Dropped) & 1U)) >> Dropped;
}

template <SmallFloat Format>
HEEDFUL_RULE Words encode(Floats x) {
  constexpr int kDropped = kFloatFraction - Format.fraction;
  constexpr int32_t kMinNormal = (kFloatBias + 1 - Format.bias) << kFloatFraction;
  // Adding this float rounds a subnormal, and leaves its code in the low bits.
  constexpr int32_t kAligner = kMinNormal + (kDropped << kFloatFraction);
  const Ints size = bits_as<Ints>(magnitude(x));
  const Ints subnormal = bits_as<Ints>(magnitude(x) + bits_as<float>(kAligner)) - kAligner;
  const Ints normal = bits_as<Ints>(round_off<kDropped>(bits_as<Words>(size - kMinNormal + (1 << kFloatFraction))));
  Ints code = size < kMinNormal ? subnormal : normal;
  code = code > Format.overflow ? Format.overflow : code;
  code = size > kInfinityBits ? Format.nan : code;
  return bits_as<Words>(code) | ((bits_as<Words>(x) & kSignBit) >> (32 - Format.bits));
}

#if defined(HEEDFUL_AVX512)

// The masked forms with every lane set: the plain ones trip -Wmaybe-uninitialized in GCC 12.
inline constexpr __mmask16 kAllLanes = 0xFFFF;

HEEDFUL_RULE HalfWords sign_extend(const void* bytes) {
  return bits_as<HalfWords>(_mm256_cvtepi8_epi16(load<__m128i>(bytes)));
}
HEEDFUL_RULE TwoHalfWords sign_extend_two(const void* bytes) {
  return bits_as<TwoHalfWords>(_mm512_cvtepi8_epi16(load<__m256i>(bytes)));
}
HEEDFUL_RULE std::array<Floats, 2> two_from_bfloat16(Floats both) {
  return {bits_as<Floats>(_mm512_unpacklo_epi16(__m512i{}, bits_as<__m512i>(both))),
          bits_as<Floats>(_mm512_unpackhi_epi16(__m512i{}, bits_as<__m512i>(both)))};
}
// One shuffle, where widening and shifting would be two operations.
HEEDFUL_RULE Floats from_bfloat16(const void* from) {
  constexpr __mmask32 kHighHalves = 0xAAAAAAAA;
  const auto sources = bits_as<__m512i>(count_from(0) << 16);
  return bits_as<Floats>(
      _mm512_maskz_permutexvar_epi16(kHighHalves, sources, _mm512_castsi256_si512(load<__m256i>(from))));
}
HEEDFUL_RULE Floats from_float16(HalfWords x) { return _mm512_maskz_cvtph_ps(kAllLanes, bits_as<__m256i>(x)); }
HEEDFUL_RULE HalfWords to_float16(Floats x) {
  return bits_as<HalfWords>(_mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(HEEDFUL_AVX2)

HEEDFUL_RULE HalfWords sign_extend(const void* bytes) {
  return bits_as<HalfWords>(_mm_cvtepi8_epi16(_mm_loadu_si64(bytes)));
}
HEEDFUL_RULE TwoHalfWords sign_extend_two(const void* bytes) {
  return bits_as<TwoHalfWords>(_mm256_cvtepi8_epi16(load<__m128i>(bytes)));
}
HEEDFUL_RULE std::array<Floats, 2> two_from_bfloat16(Floats both) {
  return {bits_as<Floats>(_mm256_unpacklo_epi16(__m256i{}, bits_as<__m256i>(both))),
          bits_as<Floats>(_mm256_unpackhi_epi16(__m256i{}, bits_as<__m256i>(both)))};
}
// The broadcast is only a load, which leaves one shuffle where widening and shifting would be two operations.
HEEDFUL_RULE Floats from_bfloat16(const void* from) {
  const __m256i high_halves = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                               -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return bits_as<Floats>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), high_halves));
}
HEEDFUL_RULE Floats from_float16(HalfWords x) { return _mm256_cvtph_ps(bits_as<__m128i>(x)); }
HEEDFUL_RULE HalfWords to_float16(Floats x) {
  return bits_as<HalfWords>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#else

HEEDFUL_RULE HalfWords sign_extend(const void* bytes) {
  using SignedBytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<SignedBytes>(bytes), HalfWords);
}
HEEDFUL_RULE Floats from_bfloat16(const void* from) {
  return bits_as<Floats>(__builtin_convertvector(load<HalfWords>(from), Words) << 16);
}
HEEDFUL_RULE Floats from_float16(HalfWords x) {
  const Words word = __builtin_convertvector(x, Words);
  const Ints code = bits_as<Ints>(word & 0x7FFFU);
  const Ints subnormal = bits_as<Ints>(__builtin_convertvector(code, Floats) * 0x1p-24F);
  const Ints normal = (code << (kFloatFraction - kFloat16.fraction)) + ((kFloatBias - kFloat16.bias) << kFloatFraction);
  const Ints size =
      (code < (1 << kFloat16.fraction) ? subnormal : normal) | ((code >= kFloat16.overflow) & kInfinityBits);
  return bits_as<Floats>(bits_as<Words>(size) | ((word << 16) & kSignBit));
}
HEEDFUL_RULE HalfWords to_float16(Floats x) { return __builtin_convertvector(encode<kFloat16>(x), HalfWords); }

#endif

#ifdef __AVX512BF16__
inline constexpr bool kHasPairedDots = true;

// Each lane of `a` and `b` is two BF16 numbers, whose two products are added to its sum. Subnormals count as zero.
HEEDFUL_RULE Floats add_pairs(Floats acc, Floats a, Floats b) {
  return _mm512_dpbf16_ps(acc, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
}

// To nearest even. Subnormals become zero.
HEEDFUL_RULE HalfWords round_to_bfloat16(Floats x) { return bits_as<HalfWords>(_mm512_cvtneps_pbh(x)); }
#else
inline constexpr bool kHasPairedDots = false;
#endif

// E4M3 is converted through a float16 of 1/256 its value. A loop that adds up products applies the factor once.
HEEDFUL_RULE constexpr float load_scale_of(DType type) { return type == DType::kE4M3 ? 256.0F : 1.0F; }

// From sign-extended bytes. The top exponent bit must be clear but for NaN. After the shift that bit repeats the sign,
// and adding one to the code carries into it only for NaN.
template <class Codes>
HEEDFUL_RULE Codes e4m3_as_float16(Codes codes) {
  const Codes shifted = codes << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

// Loads kLanes elements, divided by load_scale_of(Type). A bool is 0 when false.
template <DType Type>
HEEDFUL_RULE Floats load_unscaled(const void* from) {
  if constexpr (Type == DType::kFloat32) {
    return load(from);
  } else if constexpr (Type == DType::kBFloat16) {
    return from_bfloat16(from);
  } else if constexpr (Type == DType::kFloat16) {
    return from_float16(load<HalfWords>(from));
  } else if constexpr (Type == DType::kE5M2) {
    return from_float16(sign_extend(from) << 8);
  } else if constexpr (Type == DType::kE4M3) {
    return from_float16(e4m3_as_float16(sign_extend(from)));
  } else {
    static_assert(Type == DType::kBool);
    return from_float16((sign_extend(from) & 0xFF) << 6);
  }
}

template <DType Type>
HEEDFUL_RULE Floats load_as_floats(const void* from) {
  return load_unscaled<Type>(from) * load_scale_of(Type);
}

template <int... Lane>
HEEDFUL_RULE std::array<Floats, 2> two_from_float16(TwoHalfWords both, std::integer_sequence<int, Lane...> /*lanes*/) {
  return {from_float16(some_lanes<HalfWords, Lane...>(both)),
          from_float16(some_lanes<HalfWords, (kLanes + Lane)...>(both))};
}

// Two vectors of load_unscaled(), in the order that is cheapest to convert.
template <DType Type>
HEEDFUL_RULE std::array<Floats, 2> load_two_unscaled(const std::byte* from) {
#if defined(HEEDFUL_AVX512) || defined(HEEDFUL_AVX2)
  if constexpr (Type == DType::kBFloat16) {
    return two_from_bfloat16(load_once(from));
  } else if constexpr (Type == DType::kE4M3) {
    return two_from_float16(e4m3_as_float16(sign_extend_two(from)), LaneSequence{});
  }
#endif
  return {load_unscaled<Type>(from), load_unscaled<Type>(from + (kLanes * core::element_bytes(Type)))};
}

enum class Order : uint8_t { kAsRead, kAsStored };

// Puts two vectors of floats from the other order into this one.
template <Order To>
HEEDFUL_RULE void reorder_two([[maybe_unused]] DType type, [[maybe_unused]] float* channels) {
#if defined(HEEDFUL_AVX512) || defined(HEEDFUL_AVX2)
  if (type != DType::kBFloat16) return;
  constexpr int kQuads = kLanes / kQuad;
  const auto from = load<std::array<Quad, 2 * kQuads>>(channels);
#pragma GCC unroll 8
  for (int stored = 0; stored < 2 * kQuads; ++stored) {
    const int read = (stored % 2 * kQuads) + (stored / 2);  // the even quads come first
    store(channels + ((To == Order::kAsRead ? read : stored) * kQuad), from[To == Order::kAsRead ? stored : read]);
  }
#endif
}

// Rounds to nearest even. FP8 saturates.
template <DType Type>
HEEDFUL_RULE void store_floats_as(void* to, Floats x) {
  if constexpr (Type == DType::kFloat32) {
    store(to, x);
  } else if constexpr (Type == DType::kBFloat16) {
    const Words code = bits_as<Ints>(magnitude(x)) > kInfinityBits ? 0x7FC0U : round_off<16>(bits_as<Words>(x));
    store(to, __builtin_convertvector(code, HalfWords));
  } else if constexpr (Type == DType::kFloat16) {
    store(to, to_float16(x));
  } else {
    const Words code = encode<(Type == DType::kE4M3 ? kE4M3 : kE5M2)>(x);
    store(to, __builtin_convertvector(__builtin_convertvector(code, HalfWords), Bytes));
  }
}

template <DType Type>
using TypeTag = std::integral_constant<DType, Type>;

// Calls `visit` with a floating-point type as a TypeTag.
template <class Visit>
HEEDFUL_RULE void with_float_type(DType type, Visit visit) {
  switch (type) {
    case DType::kFloat16: return visit(TypeTag<DType::kFloat16>{});
    case DType::kBFloat16: return visit(TypeTag<DType::kBFloat16>{});
    case DType::kE4M3: return visit(TypeTag<DType::kE4M3>{});
    case DType::kE5M2: return visit(TypeTag<DType::kE5M2>{});
    default: return visit(TypeTag<DType::kFloat32>{});
  }
}

}  // namespace heedful::cpu::HEEDFUL_ISA
