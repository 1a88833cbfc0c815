// The choice of kernels for this CPU.
#pragma once

#include <optional>
#include <string_view>

#include "cpu/kernels.hpp"

namespace heedful::cpu {

struct InstructionSet {
  std::string_view name;
  bool (*usable)();
  const Kernels* kernels;
  MiddleKernel (*middle_kernel)(const core::Problem& problem) = nullptr;
  // These take the place of those in `kernels` where BF16 holds the inputs.
  const BlockKernel* bf16_many_rows = nullptr;
  std::optional<int32_t> bf16_few_rows = std::nullopt;

  Kernels kernels_for(const core::Problem& problem) const;
};

// The best that this CPU has, or the one that HEEDFUL_CPU_ISA names. Throws if that is none that can run here.
const InstructionSet& instruction_set();

}  // namespace heedful::cpu
