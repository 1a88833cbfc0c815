#include "ptxsim/program/symbols.hpp"

#include <utility>

#include "ptxsim/machine/special_registers.hpp"

namespace ptxsim {
namespace {

uint32_t place(const Variable& variable, uint32_t& end) {
  const uint32_t offset = (end + variable.alignment - 1) / variable.alignment * variable.alignment;
  end = offset + variable.bytes;
  return offset;
}

// Calls visit(register, whether the statement's result replaces it), for the result last.
template <class Visit>
void each_register(const Statement& statement, Visit visit) {
  const auto visit_argument = [&](const Argument& argument, bool is_result) {
    for (const Term& term : argument.terms) {
      if (term.kind == Term::Kind::kRegister) visit(term.value, is_result);
    }
  };
  visit_argument(statement.guard, false);
  for (size_t index = statement.arguments.size(); index-- > 0;) {
    const Argument& argument = statement.arguments[index];
    visit_argument(argument, index == 0 && !argument.is_address && statement.guard.terms.empty());
  }
}

struct Lifetime {
  bool is_used = false;
  bool is_temporary = false;  // written first, and dead by the next label
  size_t first = 0;
  size_t last = 0;
};

std::vector<Lifetime> find_lifetimes(const Entry& entry) {
  std::vector<Lifetime> lifetimes(entry.registers.size());
  size_t last_label = 0;
  for (size_t index = 0; index < entry.statements.size(); ++index) {
    if (entry.statements[index].is_labelled) last_label = index;
    each_register(entry.statements[index], [&](uint64_t number, bool is_result) {
      Lifetime& lifetime = lifetimes.at(number);
      if (!lifetime.is_used) lifetime = {.is_used = true, .is_temporary = is_result, .first = index};
      lifetime.is_temporary = lifetime.is_temporary && lifetime.first >= last_label;
      lifetime.last = index;
    });
  }
  return lifetimes;
}

}  // namespace

Symbols::Symbols(Kernel& kernel) : kernel_(kernel), entry_(kernel.entry_), sink_(new_slot(true)) {
  place_variables();
  place_registers();
}

void Symbols::place_variables() {
  uint32_t end = 0;
  for (const Variable& parameter : entry_.parameters) {
    fixed_offsets_[parameter.name] = place(parameter, end);
    kernel_.parameters.push_back({fixed_offsets_[parameter.name], parameter.bytes});
  }
  for (const Variable& variable : entry_.local) fixed_offsets_[variable.name] = place(variable, kernel_.local_bytes);
  Variable dynamic;
  for (const Variable& variable : entry_.shared) {
    if (variable.bytes != 0) shared_offsets_[variable.name] = place(variable, kernel_.dynamic_shared_start);
    if (variable.bytes == 0) dynamic.alignment = std::max(dynamic.alignment, variable.alignment);
  }
  place(dynamic, kernel_.dynamic_shared_start);
  kernel_.static_shared_bytes = kernel_.dynamic_shared_start - kReservedSharedBytes;
  for (const Variable& variable : entry_.shared) shared_offsets_.emplace(variable.name, kernel_.dynamic_shared_start);
}

// PTX has a register for every value. Temporaries share slots, so that a warp's fit the host's cache.
void Symbols::place_registers() {
  std::vector<Lifetime> lifetimes = find_lifetimes(entry_);
  registers_.resize(lifetimes.size());
  std::array<std::vector<Operand>, 2> spare;
  for (size_t index = 0; index < entry_.statements.size(); ++index) {
    each_register(entry_.statements[index], [&](uint64_t number, bool) {
      if (!std::exchange(lifetimes[number].is_used, false)) return;
      const bool is_wide = entry_.registers[number] == RegisterType::kWide;
      std::vector<Operand>& slots = spare[is_wide ? 1 : 0];
      if (!lifetimes[number].is_temporary || slots.empty()) slots.push_back(new_slot(is_wide));
      registers_[number] = slots.back();
      registers_[number].is_predicate = entry_.registers[number] == RegisterType::kPredicate;
      slots.pop_back();
    });
    each_register(entry_.statements[index], [&](uint64_t number, bool) {
      if (lifetimes[number].last == index && std::exchange(lifetimes[number].is_temporary, false))
        spare[registers_[number].is_wide ? 1 : 0].push_back(registers_[number]);
    });
  }
}

Operand Symbols::new_slot(bool is_wide) {
  return {.slot = std::exchange(kernel_.slots, kernel_.slots + (is_wide ? 2 : 1)), .is_wide = is_wide};
}

Operand Symbols::constant(uint64_t value) {
  const auto [known, is_new] = constants_.try_emplace(value);
  if (is_new) {
    auto& [low, high] = kernel_.constants_.emplace_back();
    low.fill(static_cast<uint32_t>(value));
    high.fill(static_cast<uint32_t>(value >> 32U));
    known->second = {.constant = &low, .is_wide = true};
  }
  return known->second;
}

Operand Symbols::preset(std::string_view name, uint32_t offset) {
  const auto [known, is_new] = presets_.try_emplace({name, offset});
  if (is_new) {
    const auto variable = shared_offsets_.find(name);
    known->second = new_slot(false);
    kernel_.presets.push_back(variable == shared_offsets_.end()
                                  ? Preset{known->second, special_register(name), offset}
                                  : Preset{known->second, start_of_shared_memory, variable->second + offset});
  }
  return known->second;
}

Operand Symbols::operand(const Term& term, uint64_t offset) {
  if (term.kind == Term::Kind::kRegister) return registers_[term.value];
  if (term.kind != Term::Kind::kName) return constant(term.value + offset);
  if (term.text == "_") return sink_;
  const auto variable = fixed_offsets_.find(term.text);
  return variable == fixed_offsets_.end() ? preset(term.text, offset) : constant(variable->second + offset);
}

}  // namespace ptxsim
