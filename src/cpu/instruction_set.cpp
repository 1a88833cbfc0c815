#include "cpu/instruction_set.hpp"

#include <array>
#include <cstdlib>
#include <string>

#include "core/error.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace heedful::cpu {
namespace {

#ifdef __x86_64__
// __builtin_cpu_supports knows F16C only in recent compilers.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c(); }

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

// The fastest first.
const auto& built_sets() {
  static const std::array sets{
#ifdef __x86_64__
      InstructionSet{"avx512", "avx512 few rows", "avx512 many rows", &avx512::kKernels, has_avx512()},
      InstructionSet{"avx2", "avx2 few rows", "avx2 many rows", &avx2::kKernels, has_avx2()},
#endif
      InstructionSet{"baseline", "baseline few rows", "baseline many rows", &baseline::kKernels, true},
  };
  return sets;
}

}  // namespace

const InstructionSet& instruction_set() {
  const char* variable = std::getenv("HEEDFUL_CPU_ISA");  // NOLINT(concurrency-mt-unsafe): the library never sets one
  const std::string_view forced = variable != nullptr ? variable : "";
  std::string choices;
  for (const InstructionSet& set : built_sets()) {
    if (!set.usable) continue;
    if (forced.empty() || forced == set.name) return set;
    choices += core::concat(choices.empty() ? "" : ", ", set.name);
  }
  core::fail(HEEDFUL_INVALID_ARGUMENT, "HEEDFUL_CPU_ISA: got \"", forced, "\"; this CPU can run ", choices);
}

}  // namespace heedful::cpu
