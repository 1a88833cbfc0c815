#include "ptxsim/program/kernel.hpp"

#include <cxxabi.h>

#include <cstdlib>
#include <set>

#include "ptxsim/fault.hpp"
#include "ptxsim/instructions/families.hpp"

namespace ptxsim {
namespace {

std::string shortened(std::string_view text) {
  constexpr size_t kEnds = 70;
  return text.size() <= 2 * kEnds ? std::string(text)
                                  : concat(text.substr(0, kEnds), " ... ", text.substr(text.size() - kEnds));
}

const Form& form_of(std::string_view instruction) {
  static const auto table = [] {
    std::map<std::pair<std::string_view, std::string_view>, Form> forms;
    for (const auto family : kFamilies) {
      for (const Form& form : family()) forms[{form.opcode, form.type}] = form;
    }
    return forms;
  }();
  const std::string_view type = instruction.substr(instruction.rfind('.') + 1);
  for (size_t end = instruction.size(); end != instruction.npos; end = instruction.rfind('.', end - 1)) {
    for (const std::string_view named : {type, std::string_view()}) {
      if (const auto form = table.find({instruction.substr(0, end), named}); form != table.end()) return form->second;
    }
  }
  fail(instruction);
}

Instruction decode(const Statement& statement, Symbols& symbols) {
  const Form& form = form_of(statement.opcode);
  std::string_view modifiers = statement.opcode.substr(form.opcode.size());
  if (!form.type.empty()) modifiers.remove_suffix(form.type.size() + 1);
  Decoder decoder(statement, modifiers, symbols);
  Instruction instruction{form.decode(decoder), {}, statement.guard_is_negated};
  decoder.finish();
  if (!statement.guard.terms.empty()) instruction.guard = symbols.operand(statement.guard.terms[0]);
  return instruction;
}

}  // namespace

std::string demangled(const std::string& symbol) {
  const std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr),
                                                    std::free);
  return name ? name.get() : symbol;
}

Kernel::Kernel(const Module& module, const std::string& symbol, std::string text)
    : name(shortened(demangled(symbol))), text_(std::move(text)), entry_(module.parse_entry(text_)) {
  Symbols symbols(*this);
  std::set<std::string> unknown;
  for (Statement& statement : entry_.statements) {
    try {
      instructions.push_back(decode(statement, symbols));
    } catch (const Fault& form) {
      unknown.insert(form.what());
    }
    statement.arguments = {};
  }
  std::string list;
  for (const std::string& form : unknown) list += concat("\n  ", form);
  if (!list.empty()) fail("not simulated, in ", name, ":", list);
}

std::string Kernel::describe(uint32_t index) const {
  const Statement& statement = entry_.statements.at(index);
  std::string text = concat("`", shortened(statement.text), "`");
  for (int source = statement.source; source >= 0; source = entry_.sources[source].inlined_at) {
    const SourceLine& line = entry_.sources[source];
    text += concat(source == statement.source ? " at " : " < ", line.file, ":", line.line);
  }
  return text;
}

}  // namespace ptxsim
