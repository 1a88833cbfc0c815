// The choice of kernels for this CPU.
#pragma once

#include <string_view>

#include "cpu/kernels.hpp"

namespace heedful::cpu {

struct InstructionSet {
  std::string_view name;
  std::string_view few_rows_kernel;
  std::string_view many_rows_kernel;
  const Kernels* kernels;
  bool usable;
};

// The best that this CPU has, or the one that HEEDFUL_CPU_ISA names. Throws if that is none that can run here.
const InstructionSet& instruction_set();

}  // namespace heedful::cpu
