#include "ptxsim/program/decoder.hpp"

#include "ptxsim/program/tokens.hpp"

namespace ptxsim {

Decoder::Decoder(const Statement& statement, std::string_view modifiers, Symbols& symbols)
    : statement_(statement), symbols_(symbols) {
  while (!modifiers.empty()) {
    const size_t end = std::min(modifiers.find('.', 1), modifiers.size());
    modifiers_.push_back(modifiers.substr(1, end - 1));
    modifiers.remove_prefix(end);
  }
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

void Decoder::need(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) {
    if (!take(modifier)) refuse();
  }
}

void Decoder::ignore(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) take(modifier);
}

std::string_view Decoder::take_next() {
  if (modifiers_.empty()) refuse();
  const std::string_view modifier = modifiers_.front();
  take(modifier);
  return modifier;
}

int Decoder::take_number(std::string_view prefix, std::string_view suffix) {
  for (const std::string_view modifier : modifiers_) {
    if (!modifier.starts_with(prefix) || !modifier.substr(prefix.size()).ends_with(suffix)) continue;
    if (const auto number = parse_number({modifier.begin() + prefix.size(), modifier.end() - suffix.size()})) {
      take(modifier);
      return static_cast<int>(*number);
    }
  }
  return 0;
}

const Argument& Decoder::next_argument(bool is_address) {
  if (!has_operand() || has_address() != is_address) refuse();
  return statement_.arguments[next_++];
}

std::vector<Operand> Decoder::operands() {
  const Argument& argument = next_argument(false);
  std::vector<Operand> list;
  list.reserve(argument.terms.size());
  for (const Term& term : argument.terms) list.push_back(symbols_.operand(term, argument.offset));
  return list;
}

std::vector<Operand> Decoder::operands(size_t count) {
  std::vector<Operand> list = operands();
  if (list.size() != count) refuse();
  return list;
}

Address Decoder::address() {
  const Argument& argument = next_argument(true);
  Address address{symbols_.operand(argument.terms[0]), argument.offset, {}};
  for (size_t index = 1; index < argument.terms.size(); ++index)
    address.coordinates.push_back(symbols_.operand(argument.terms[index]));
  return address;
}

uint64_t Decoder::constant() {
  const Term& term = next_argument(false).terms[0];
  if (term.kind != Term::Kind::kConstant && term.kind != Term::Kind::kLabel) refuse();
  return term.value;
}

void Decoder::finish() const {
  if (!modifiers_.empty() || has_operand()) refuse();
}

void Decoder::refuse() const { fail(statement_.opcode); }

}  // namespace ptxsim
