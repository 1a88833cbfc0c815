// Hands a statement's modifiers and operands to the function that knows its form.
#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "ptxsim/program/symbols.hpp"

namespace ptxsim {

struct Address {
  Operand base;
  uint64_t offset = 0;
  std::vector<Operand> coordinates;  // of a box
};

// Whatever a form does not take makes the instruction one that is not simulated.
class Decoder {
 public:
  Decoder(const Statement& statement, std::string_view modifiers, Symbols& symbols);

  bool take(std::string_view modifier);
  void need(std::initializer_list<std::string_view> modifiers);
  // For hints, and for orderings that always hold here.
  void ignore(std::initializer_list<std::string_view> modifiers);
  // The first modifier that is left, so that types come in their order.
  std::string_view take_next();
  // The number in the modifier that is `prefix`, digits and `suffix`; or 0 if there is none.
  int take_number(std::string_view prefix, std::string_view suffix = "");

  size_t operands_left() const { return statement_.arguments.size() - next_; }
  bool has_operand() const { return operands_left() != 0; }
  bool has_address() const { return has_operand() && statement_.arguments[next_].is_address; }
  bool has_list(size_t position) const { return statement_.arguments.at(position).terms.size() > 1; }
  bool has_name(size_t position, std::string_view name) const {
    return statement_.arguments.at(position).terms[0].text == name;
  }
  void skip_operand() { next_argument(false); }
  Operand operand() { return operands(1)[0]; }
  std::vector<Operand> operands();
  std::vector<Operand> operands(size_t count);
  Address address();
  // Or a label's instruction.
  uint64_t constant();

  void finish() const;
  [[noreturn]] void refuse() const;

 private:
  const Argument& next_argument(bool is_address);

  const Statement& statement_;
  Symbols& symbols_;
  std::vector<std::string_view> modifiers_;
  size_t next_ = 0;
};

// An instruction has the form with the longest opcode that it starts with; of two, the one that names its type.
struct Form {
  std::string_view opcode;
  Action (*decode)(Decoder&);
  std::string_view type{};  // the last modifier
};

using Forms = std::vector<Form>;

}  // namespace ptxsim
