// Blackwell's tensor memory, and the 2-CTA tcgen05.mma that one thread issues for a cluster of two (PTX's CTA pair).
//
// An MMA is 128 rows by N. Each CTA has 64 rows of A and of the accumulator, and half of the columns of B, all at the
// same addresses in both. In a CTA's tensor memory, lanes 0-63 accumulate its rows against the first CTA's columns of
// B, and lanes 64-127 against the second's. So the accumulator takes N / 2 columns. Warp w reaches the 32 lanes from
// 32w.
#pragma once

#include <cstdint>

#include "cuda/arch/barrier.cuh"
#include "cuda/arch/numbers.cuh"
#include "cuda/arch/shared_operand.cuh"

namespace heedful::arch {

inline constexpr int kClusterCtas = 2;
inline constexpr int kClusterRows = 128;
inline constexpr int kTensorColumns = 512;  // a column is one word in every lane

// Allocates all tensor memory, and writes its address to shared memory. The same warp of both CTAs must call this, once
// both are running.
HEEDFUL_DEVICE void allocate_tensor_memory(uint32_t& address) {
  asm volatile(
      "tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%0], %1;"
      "tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned;" ::"r"(shared_address(&address)),
      "r"(kTensorColumns)
      : "memory");
}

HEEDFUL_DEVICE void free_tensor_memory(uint32_t address) {
  asm volatile("tcgen05.dealloc.cta_group::2.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(kTensorColumns) : "memory");
}

// A barrier orders work on tensor memory only if it stands between these two fences.
HEEDFUL_DEVICE void fence_tensor_work_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
HEEDFUL_DEVICE void fence_tensor_work_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// 32 adjacent columns of tensor memory. A whole warp moves them, each thread those of its own lane.
class TensorMemoryVec {
 public:
  static constexpr int kColumns = 32;

  HEEDFUL_DEVICE TensorMemoryVec(uint32_t column, int warp) : address_(column + (warp * kWarpThreads << 16U)) {}

  // Returns once the values are in registers.
  HEEDFUL_DEVICE void load(float* to) const {
    asm volatile(
        "tcgen05.ld.sync.aligned.32x32b.x32.b32 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, [%32];"
        "tcgen05.wait::ld.sync.aligned;"
        : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]), "=f"(to[4]), "=f"(to[5]), "=f"(to[6]), "=f"(to[7]),
          "=f"(to[8]), "=f"(to[9]), "=f"(to[10]), "=f"(to[11]), "=f"(to[12]), "=f"(to[13]), "=f"(to[14]), "=f"(to[15]),
          "=f"(to[16]), "=f"(to[17]), "=f"(to[18]), "=f"(to[19]), "=f"(to[20]), "=f"(to[21]), "=f"(to[22]),
          "=f"(to[23]), "=f"(to[24]), "=f"(to[25]), "=f"(to[26]), "=f"(to[27]), "=f"(to[28]), "=f"(to[29]),
          "=f"(to[30]), "=f"(to[31])
        : "r"(address_)
        : "memory");
  }

  // The store is complete only after wait_for_tensor_stores.
  HEEDFUL_DEVICE void store(const float* from) const {
    asm volatile(
        "tcgen05.st.sync.aligned.32x32b.x32.b32 [%32], {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, "
        "%14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31};" ::"f"(from[0]),
        "f"(from[1]), "f"(from[2]), "f"(from[3]), "f"(from[4]), "f"(from[5]), "f"(from[6]), "f"(from[7]), "f"(from[8]),
        "f"(from[9]), "f"(from[10]), "f"(from[11]), "f"(from[12]), "f"(from[13]), "f"(from[14]), "f"(from[15]),
        "f"(from[16]), "f"(from[17]), "f"(from[18]), "f"(from[19]), "f"(from[20]), "f"(from[21]), "f"(from[22]),
        "f"(from[23]), "f"(from[24]), "f"(from[25]), "f"(from[26]), "f"(from[27]), "f"(from[28]), "f"(from[29]),
        "f"(from[30]), "f"(from[31]), "r"(address_)
        : "memory");
  }

 private:
  uint32_t address_;
};

HEEDFUL_DEVICE void wait_for_tensor_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// The instruction descriptor of a 2-CTA MMA. A is K-major, and the accumulator is FP32.
struct PairMma {
  uint32_t bits;

  // The two types have the same size, and only FP8 ones may differ.
  static HEEDFUL_DEVICE PairMma of(DType a, DType b, Along b_along, uint32_t columns) {
    constexpr uint32_t kFloat32Acc = 1U << 4U;
    const auto format = [](DType type) { return type == DType::kBFloat16 || type == DType::kE5M2 ? 1U : 0U; };
    return {kFloat32Acc | (format(a) << 7U) | (format(b) << 10U) | ((b_along == Along::kN ? 1U : 0U) << 16U) |
            (columns / 8 << 17U) | (uint32_t{kClusterRows} / 16 << 24U)};
  }

  // Issues one step of kStepBytes, from one thread of the cluster's first CTA. MMAs on one accumulator run in order.
  template <int kElementBytes>
  HEEDFUL_DEVICE void start(uint32_t acc, SharedOperand a, SharedOperand b, bool accumulates) const {
    constexpr uint64_t kVersion = uint64_t{1} << 46U;  // all else is as on Hopper
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %4, 0;"
        "tcgen05.mma.cta_group::2.kind::%6 [%0], %1, %2, %3, {%5, %5, %5, %5, %5, %5, %5, %5}, p;}" ::"r"(acc),
        "l"(a.descriptor() | kVersion), "l"(b.descriptor() | kVersion), "r"(bits), "r"(uint32_t{accumulates}), "r"(0),
        "C"(kElementBytes == 1 ? kKindOfFp8 : kKindOf16Bits)
        : "memory");
  }

 private:
  static constexpr char kKindOfFp8[] = "f8f6f4";
  static constexpr char kKindOf16Bits[] = "f16";
};

// Arrives on this barrier in both CTAs, once all MMAs that this thread has issued are complete.
HEEDFUL_DEVICE void arrive_after_mmas(Barrier& barrier) {
  asm volatile(
      "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;" ::"r"(
          barrier.address()),
      "h"(uint16_t{0b11})
      : "memory");
}

}  // namespace heedful::arch
