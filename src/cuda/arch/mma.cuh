// A warp's synchronous matrix product: 16 x 8 sums += A (16 x 16) . B (16 x 8).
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

// `sums` points to four registers.
template <DType kType>
HEEDFUL_DEVICE void mma(float* sums, const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.%10.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high), "C"(MmaText<kType>::kTypes));
}

}  // namespace heedful::arch
