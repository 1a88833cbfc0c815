// Conversions between number formats, and the approximate functions of the special-function unit.
#pragma once

#include <cstdint>

#include "core/tensor.hpp"
#include "cuda/arch/thread.cuh"

namespace heedful::arch {

// Tensor cores add this many products of 16-bit numbers to an accumulator at once, and then truncate.
#if HEEDFUL_FOR_TURING
inline constexpr int kProductsPerAddition = 4;
#elif __CUDA_ARCH__ < 900
inline constexpr int kProductsPerAddition = 8;
#else
inline constexpr int kProductsPerAddition = 16;
#endif

using core::DType;

HEEDFUL_DEVICE float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// PTX allows tanh.approx an error of 2^-11. On an H100 the worst over all floats is 8e-6; no other GPU is measured.
#if __CUDA_ARCH__ == 900
inline constexpr bool kTanhIsClose = true;
#else
inline constexpr bool kTanhIsClose = false;
#endif

HEEDFUL_DEVICE float tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

HEEDFUL_DEVICE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

#if __CUDA_ARCH__ >= 890
inline constexpr bool kConvertsFp8 = true;
#else
inline constexpr bool kConvertsFp8 = false;
#endif

// Rounds to FP8 without the instruction for it, by adding a `carrier` whose last bit is worth FP8's last bit. The FP8
// bits are then cut out of the result's FP16 form.
template <DType kType>
HEEDFUL_DEVICE uint32_t round_to_fp8(float x) {
  constexpr bool kE4M3 = kType == DType::kE4M3;
  constexpr uint32_t kExponentBits = 0x7F800000;
  constexpr uint32_t kNaNBits = 0x7F;
  const float size = fminf(fabsf(x), kE4M3 ? 448.0F : 57344.0F);
  const float power = fmaxf(__uint_as_float(__float_as_uint(size) & kExponentBits), kE4M3 ? 0x1p-6F : 0x1p-14F);
  const float carrier = power * (kE4M3 ? 0x1p20F : 0x1p21F);
  const float rounded = __fsub_rn(__fadd_rn(size, carrier), carrier);
  uint16_t half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(kE4M3 ? rounded * 0x1p-8F : rounded));
  return isnan(x) ? kNaNBits : (half >> (kE4M3 ? 7U : 8U)) | (__float_as_uint(x) >> 31U << 7U);
}

// Converts the E4M3 numbers in bytes 1 and 3 to a pair of FP16.
HEEDFUL_DEVICE uint32_t odd_e4m3_to_fp16(uint32_t word) {
  constexpr uint32_t kTwice256 = 0x5C005C00;
  const uint32_t sizes = (word >> 1U) & 0x3F803F80U;
  const uint32_t nans = (sizes + 0x00800080U) & 0x40004000U;
  uint32_t pair;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(sizes | nans | (word & 0x80008000U)), "r"(kTwice256));
  return pair;
}

#if HEEDFUL_FOR_TURING
template <DType kType>
HEEDFUL_DEVICE uint32_t pack_16_bits(float low, float high) {
  if constexpr (kType == DType::kFloat16) {
    uint32_t word;
    asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
        : "=r"(word)
        : "f"(low), "f"(high));
    return word;
  } else {
    const auto to_even = [](float x) {
      const uint32_t bits = __float_as_uint(x);
      return isnan(x) ? 0x7FFF0000U : bits + 0x7FFFU + ((bits >> 16U) & 1U);
    };
    return __byte_perm(to_even(low), to_even(high), 0x7632);
  }
}
#else
template <DType kType>
HEEDFUL_DEVICE uint32_t pack_16_bits(float low, float high) {
  uint32_t word;
  if constexpr (kType == DType::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}
#endif

// Rounds two numbers to nearest, `low` in the low bits. FP8 saturates, and fills only the low half of the word.
template <DType kType>
HEEDFUL_DEVICE uint32_t pack(float low, float high) {
  uint32_t word;
  if constexpr (core::is_16_bit(kType)) {
    word = pack_16_bits<kType>(low, high);
  } else if constexpr (!kConvertsFp8) {
    word = round_to_fp8<kType>(low) | (round_to_fp8<kType>(high) << 8U);
  } else {
    uint16_t bytes;
    if constexpr (kType == DType::kE4M3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    } else {
      static_assert(kType == DType::kE5M2);
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    }
    word = bytes;
  }
  return word;
}

// Converts four FP8 numbers to two pairs of FP16, which holds both FP8 formats exactly.
template <DType kType>
HEEDFUL_DEVICE uint2 fp8_to_fp16(uint32_t word) {
  uint2 pairs{__byte_perm(word, 0, 0x1404), __byte_perm(word, 0, 0x3424)};
  if constexpr (kType == DType::kE4M3 && kConvertsFp8) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(word));
  } else if constexpr (kType == DType::kE4M3) {
    pairs = {odd_e4m3_to_fp16(pairs.x), odd_e4m3_to_fp16(pairs.y)};
  }
  return pairs;
}

// The inverse of pack.
template <DType kType>
HEEDFUL_DEVICE float2 unpack(uint32_t word) {
  if constexpr (core::is_fp8(kType)) {
    return unpack<DType::kFloat16>(fp8_to_fp16<kType>(word).x);
  } else if constexpr (kType == DType::kBFloat16) {
    return {__uint_as_float(word << 16U), __uint_as_float(word & 0xFFFF0000U)};
  } else {
    float2 pair;
    asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
    return pair;
  }
}

HEEDFUL_DEVICE uint32_t add_halves(uint32_t a, uint32_t b) {
  uint32_t sums;
  asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sums) : "r"(a), "r"(b));
  return sums;
}

// Returns the largest number in kCount pairs of FP16, ignoring NaN.
template <int kCount, class PairAt>
HEEDFUL_DEVICE float largest_of_halves(PairAt pair_at) {
#if HEEDFUL_FOR_TURING
  uint32_t pair = 0xFC00FC00;  // minus infinities
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    uint32_t larger;
    asm("set.gt.u32.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(pair_at(index)), "r"(pair));
    pair = (pair_at(index) & larger) | (pair & ~larger);
  }
#else
  uint32_t pair = pair_at(0);
#pragma unroll
  for (int index = 1; index < kCount; ++index) asm("max.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(pair_at(index)));
#endif
  const float2 largest = unpack<DType::kFloat16>(pair);
  return fmaxf(largest.x, largest.y);
}

// Makes a mask for a pair of 16-bit numbers. Each half repeats the top bit of byte `byte` of `low` or `high`.
HEEDFUL_DEVICE uint32_t spread_top_bits(uint32_t low, uint32_t high, uint32_t byte) {
  uint32_t mask;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(mask) : "r"(low), "r"(high), "r"(0xCC88U + (0x1111U * byte)));
  return mask;
}

// Converts four FP8 numbers to two pairs of FP16 or BF16.
template <DType kFrom, DType kTo>
HEEDFUL_DEVICE uint2 convert_fp8(uint32_t word) {
  const uint2 pairs = fp8_to_fp16<kFrom>(word);
  if constexpr (kTo == DType::kFloat16) return pairs;
  const auto to_bf16 = [](uint32_t halves) {
    const float2 pair = unpack<DType::kFloat16>(halves);
    return __byte_perm(__float_as_uint(pair.x), __float_as_uint(pair.y), 0x7632);  // exact, so nothing to round
  };
  return {to_bf16(pairs.x), to_bf16(pairs.y)};
}

template <DType kFrom, DType kTo>
HEEDFUL_DEVICE uint4 convert_fp8(uint32_t first, uint32_t second) {
  const uint2 low = convert_fp8<kFrom, kTo>(first);
  const uint2 high = convert_fp8<kFrom, kTo>(second);
  return {low.x, low.y, high.x, high.y};
}

// These call body<type>(), so that a loop inside it has no branch on the type.
template <class Body>
HEEDFUL_DEVICE void with_16_or_32_bit_type(DType type, Body body) {
  if (type == DType::kFloat32) return body.template operator()<DType::kFloat32>();
  if (type == DType::kFloat16) return body.template operator()<DType::kFloat16>();
  return body.template operator()<DType::kBFloat16>();
}

template <class Body>
HEEDFUL_DEVICE void with_fp8_type(DType type, Body body) {
  if (type == DType::kE4M3) return body.template operator()<DType::kE4M3>();
  return body.template operator()<DType::kE5M2>();
}

template <class Body>
HEEDFUL_DEVICE void with_float_type(DType type, Body body) {
  if (core::is_fp8(type)) return with_fp8_type(type, body);
  return with_16_or_32_bit_type(type, body);
}

// Loads one element whose type is known only at run time.
HEEDFUL_DEVICE float load_float(const void* data, DType type, int64_t index) {
  if (type == DType::kFloat32) return static_cast<const float*>(data)[index];
  if (core::is_fp8(type)) {
    const uint32_t bits = static_cast<const uint8_t*>(data)[index];
    return (type == DType::kE4M3 ? unpack<DType::kE4M3>(bits) : unpack<DType::kE5M2>(bits)).x;
  }
  const uint32_t bits = static_cast<const uint16_t*>(data)[index];
  return (type == DType::kFloat16 ? unpack<DType::kFloat16>(bits) : unpack<DType::kBFloat16>(bits)).x;
}

HEEDFUL_DEVICE void store_float(void* data, DType type, int64_t index, float value) {
  if (type == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else if (core::is_fp8(type)) {
    static_cast<uint8_t*>(data)[index] =
        type == DType::kE4M3 ? pack<DType::kE4M3>(value, 0.0F) : pack<DType::kE5M2>(value, 0.0F);
  } else {
    static_cast<uint16_t*>(data)[index] =
        type == DType::kFloat16 ? pack<DType::kFloat16>(value, 0.0F) : pack<DType::kBFloat16>(value, 0.0F);
  }
}

}  // namespace heedful::arch
