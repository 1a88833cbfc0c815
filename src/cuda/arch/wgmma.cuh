// wgmma, Hopper's asynchronous MMA: a warpgroup's accumulator (64 x N) += A (64 x 32 bytes) . B (N x 32 bytes).
#pragma once

#include <cstdint>

#include "cuda/arch/numbers.cuh"
#include "cuda/arch/shared_operand.cuh"

namespace heedful::arch {

// The fence goes before a group's first wgmma, and after any ordinary write to its registers.
HEEDFUL_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HEEDFUL_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `kPending` committed groups are running. `acc` is the accumulator that becomes readable: naming
// it keeps the compiler from moving its uses above the wait.
template <int kPending, int kCount>
HEEDFUL_DEVICE void wgmma_wait(float (&acc)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#pragma unroll
  for (int index = 0; index < kCount; ++index) pin(acc[index]);
}

// The parts of the instruction's text that depend on the operands.
template <DType kType>
struct WgmmaTypes {
  static constexpr char kText[] = "k16.f32.f16.f16";
};
template <>
struct WgmmaTypes<DType::kBFloat16> {
  static constexpr char kText[] = "k16.f32.bf16.bf16";
};
template <>
struct WgmmaTypes<DType::kE4M3> {
  static constexpr char kText[] = "k32.f32.e4m3.e4m3";
};

template <DType kType, Along kB>
struct WgmmaLayouts {
  static constexpr char kText[] = ", 0, 0";
};
template <DType kType>
struct WgmmaLayouts<kType, Along::kN> {
  static constexpr char kText[] = ", 0, 1";
};
template <>
struct WgmmaLayouts<DType::kE4M3, Along::kK> {
  static constexpr char kText[] = "";
};

// Inline PTX names each register, so each N needs its own operand list.
// clang-format off
#define HEEDFUL_EIGHT(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3]), \
                         "+f"(acc[i + 4]), "+f"(acc[i + 5]), "+f"(acc[i + 6]), "+f"(acc[i + 7])
#define HEEDFUL_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define HEEDFUL_NAMES_48 HEEDFUL_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define HEEDFUL_NAMES_64 HEEDFUL_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define HEEDFUL_NAMES_80 HEEDFUL_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define HEEDFUL_NAMES_96 HEEDFUL_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define HEEDFUL_NAMES_128 HEEDFUL_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define HEEDFUL_NAMES_192 HEEDFUL_NAMES_128 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define HEEDFUL_NAMES_256 HEEDFUL_NAMES_192 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define HEEDFUL_ACC_32 HEEDFUL_EIGHT(0), HEEDFUL_EIGHT(8)
#define HEEDFUL_ACC_48 HEEDFUL_ACC_32, HEEDFUL_EIGHT(16)
#define HEEDFUL_ACC_64 HEEDFUL_ACC_48, HEEDFUL_EIGHT(24)
#define HEEDFUL_ACC_80 HEEDFUL_ACC_64, HEEDFUL_EIGHT(32)
#define HEEDFUL_ACC_96 HEEDFUL_ACC_80, HEEDFUL_EIGHT(40)
#define HEEDFUL_ACC_128 HEEDFUL_ACC_96, HEEDFUL_EIGHT(48), HEEDFUL_EIGHT(56)
#define HEEDFUL_ACC_192 HEEDFUL_ACC_128, HEEDFUL_EIGHT(64), HEEDFUL_EIGHT(72), HEEDFUL_EIGHT(80), HEEDFUL_EIGHT(88)
#define HEEDFUL_ACC_256 HEEDFUL_ACC_192, HEEDFUL_EIGHT(96), HEEDFUL_EIGHT(104), HEEDFUL_EIGHT(112), HEEDFUL_EIGHT(120)

// Defines wgmma for a K-major A in shared memory, and for a 16-bit A in registers. Without `accumulate`, they overwrite
// the accumulator.
#define HEEDFUL_DEFINE_WGMMA(N, x0, x1, x2, x3, x4, x5, x6, x7)                                                       \
  template <DType kType, Along kB>                                                                                    \
  HEEDFUL_DEVICE void wgmma(float (&acc)[N / 2], SharedOperand a, SharedOperand b, bool accumulate) {                 \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " x2 ", 0; wgmma.mma_async.sync.aligned.m64n" #N x3                   \
                 " {" HEEDFUL_NAMES_##N "}, " x0 ", " x1 ", p, 1, 1" x4 ";}"                                          \
                 : HEEDFUL_ACC_##N                                                                                    \
                 : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{accumulate}), "C"(WgmmaTypes<kType>::kText),     \
                   "C"(WgmmaLayouts<kType, kB>::kText));                                                              \
  }                                                                                                                   \
  template <DType kType, Along kB>                                                                                    \
  HEEDFUL_DEVICE void wgmma(float (&acc)[N / 2], const uint32_t (&a)[4], SharedOperand b, bool accumulate) {          \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " x5 ", 0; wgmma.mma_async.sync.aligned.m64n" #N x6                   \
                 " {" HEEDFUL_NAMES_##N "}, {" x0 ", " x1 ", " x2 ", " x3 "}, " x4 ", p, 1, 1, " x7 ";}"              \
                 : HEEDFUL_ACC_##N                                                                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(int{accumulate}),             \
                   "C"(WgmmaTypes<kType>::kText), "n"(int{kB == Along::kN}));                                         \
  }

HEEDFUL_DEFINE_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22", "%23")
HEEDFUL_DEFINE_WGMMA(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30", "%31")
HEEDFUL_DEFINE_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38", "%39")
HEEDFUL_DEFINE_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46", "%47")
HEEDFUL_DEFINE_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54", "%55")
HEEDFUL_DEFINE_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70", "%71")
HEEDFUL_DEFINE_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102", "%103")
HEEDFUL_DEFINE_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134", "%135")
// clang-format on

}  // namespace heedful::arch
