// The choice of kernels for this CPU.
#pragma once

#include <string_view>

#include "cpu/kernels.hpp"

namespace heedful::cpu {

struct InstructionSet {
  std::string_view name;
  bool (*usable)();
  const Kernels* kernels;
  const BlockKernel* amx_kernel = nullptr;

  Kernels kernels_for(core::DType query_type) const;
};

// The best that this CPU has, or the one that HEEDFUL_CPU_ISA names. Throws if that is none that can run here.
const InstructionSet& instruction_set();

}  // namespace heedful::cpu
