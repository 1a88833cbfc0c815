#include "cpu/instruction_set.hpp"

#include <array>
#include <cstdlib>
#include <string>

#include "core/error.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace heedful::cpu {
namespace {

#ifdef __x86_64__
struct CpuidLeaf {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;

  explicit CpuidLeaf(unsigned leaf) { __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx); }
};

// __builtin_cpu_supports knows F16C and AMX only in recent compilers.
bool has_f16c() {
  static const bool has = (CpuidLeaf(1).ecx & bit_F16C) != 0;
  return has;
}

bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c(); }

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

// They are known to beat the multiply-adds that they replace only on AMD's.
bool has_fast_bf16_dots() { return has_avx512() && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

// Linux ends a process that uses the tile registers without asking, since they enlarge its signal frames. The
// permission covers all its threads, and its forks.
bool may_use_tiles() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool has_amx() {
  constexpr unsigned kBf16AndTiles = (1U << 22U) | (1U << 24U);
  static const bool has = has_avx512() && (CpuidLeaf(7).edx & kBf16AndTiles) == kBf16AndTiles && may_use_tiles();
  return has;
}

bool dims_are_multiples(const core::Shape& shape, int of) { return shape.dim % of == 0 && shape.dim_v % of == 0; }

bool has_lines_of_bfloat16(const core::Problem& problem) {
  return read_type(problem) == core::DType::kBFloat16 && dims_are_multiples(problem.shape, kLineNumbers);
}

MiddleKernel one_tile_kernel(const core::Problem& problem) {
  if (!has_lines_of_bfloat16(problem)) return {};
  return {&amx::kOneTile, kMinOneTileRows};
}

MiddleKernel banded_kernel(const core::Problem& problem) {
  if (!has_lines_of_bfloat16(problem)) return {};
  return {&avx512_bf16::kBandedRows, kMinBandedRows};
}

MiddleKernel one_panel_kernel(const core::Problem& problem) {
  if (!dims_are_multiples(problem.shape, kSubtileChannels)) return {};
  return {&avx2::kOnePanel, kMinOnePanelRows};
}
#endif

// The fastest first.
constexpr std::array kBuiltSets{
#ifdef __x86_64__
    InstructionSet{"amx", has_amx, &avx512::kKernels, one_tile_kernel, &amx::kBf16ManyRows, amx::kFewRows},
    InstructionSet{"avx512_bf16", has_fast_bf16_dots, &avx512_bf16::kKernels, banded_kernel,
                   &avx512_bf16::kBf16ManyRows},
    InstructionSet{"avx512", has_avx512, &avx512::kKernels},
    InstructionSet{"avx2", has_avx2, &avx2::kKernels, one_panel_kernel},
#endif
    InstructionSet{"baseline", [] { return true; }, &baseline::kKernels},
};

}  // namespace

Kernels InstructionSet::kernels_for(const core::Problem& problem) const {
  Kernels chosen = *kernels;
  // K and V are then BF16 or FP8 too.
  const bool fits_bfloat16 = problem.q.dtype != core::DType::kFloat32 && problem.q.dtype != core::DType::kFloat16;
  if (bf16_many_rows != nullptr && fits_bfloat16) {
    chosen.few_rows = bf16_few_rows.value_or(chosen.few_rows);
    chosen.for_many_rows = bf16_many_rows;
  }
  if (middle_kernel != nullptr) chosen.for_middle_rows = middle_kernel(problem);
  return chosen;
}

const InstructionSet& instruction_set() {
  const char* variable = std::getenv("HEEDFUL_CPU_ISA");  // NOLINT(concurrency-mt-unsafe): the library never sets one
  const std::string_view forced = variable != nullptr ? variable : "";
  for (const InstructionSet& set : kBuiltSets) {
    if ((forced.empty() || forced == set.name) && set.usable()) return set;
  }
  std::string choices;
  for (const InstructionSet& set : kBuiltSets) {
    if (set.usable()) choices += core::concat(choices.empty() ? "" : ", ", set.name);
  }
  core::fail(HEEDFUL_INVALID_ARGUMENT, "HEEDFUL_CPU_ISA: got \"", forced, "\"; this CPU can run ", choices);
}

}  // namespace heedful::cpu
