// Gives each register, constant and variable of a kernel its place.
#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "ptxsim/program/kernel.hpp"

namespace ptxsim {

class Symbols {
 public:
  explicit Symbols(Kernel& kernel);

  Operand operand(const Term& term, uint64_t offset = 0);

 private:
  void place_variables();
  void place_registers();
  Operand new_slot(bool is_wide);
  Operand constant(uint64_t value);
  Operand preset(std::string_view name, uint32_t offset);

  Kernel& kernel_;
  const Entry& entry_;
  std::vector<Operand> registers_;
  std::map<uint64_t, Operand> constants_;
  std::map<std::pair<std::string_view, uint32_t>, Operand> presets_;
  std::map<std::string_view, uint32_t> fixed_offsets_;  // of parameters and local variables
  std::map<std::string_view, uint32_t> shared_offsets_;
  Operand sink_;
};

}  // namespace ptxsim
