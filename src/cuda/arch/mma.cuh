// mma.sync, a warp's synchronous MMA: accumulator (16 x 8) += A (16 x 16) . B (16 x 8).
#pragma once

#include "cuda/arch/numbers.cuh"

namespace heedful::arch {

template <DType kType>
struct MmaText {
  static constexpr char kTypes[] = "f16.f16";
};
template <>
struct MmaText<DType::kBFloat16> {
  static constexpr char kTypes[] = "bf16.bf16";
};

// An FP32 accumulator is four `float` registers. An FP16 one is two `uint32_t`, each a pair of FP16; GeForce cards run
// that MMA twice as fast.
#if HEEDFUL_FOR_TURING
HEEDFUL_DEVICE void half_mma(float* acc, uint32_t a_low, uint32_t a_high, uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a_low), "r"(a_high), "r"(b));
}

HEEDFUL_DEVICE void half_mma(uint32_t* acc, uint32_t a_low, uint32_t a_high, uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
      : "+r"(acc[0]), "+r"(acc[1])
      : "r"(a_low), "r"(a_high), "r"(b));
}

template <DType kType, class Acc>
HEEDFUL_DEVICE void mma(Acc* acc, const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
  static_assert(kType == DType::kFloat16);
  half_mma(acc, a[0], a[1], b_low);
  half_mma(acc, a[2], a[3], b_high);
}
#else
template <DType kType>
HEEDFUL_DEVICE void mma(float* acc, const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.%10.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high), "C"(MmaText<kType>::kTypes));
}

template <DType kType>
HEEDFUL_DEVICE void mma(uint32_t* acc, const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
  static_assert(kType == DType::kFloat16);
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
      : "+r"(acc[0]), "+r"(acc[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}
#endif

}  // namespace heedful::arch
