// PTX text as statements, with every name looked up. Views point into the text that was parsed.
#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

namespace ptxsim {

struct Term {
  enum class Kind : uint8_t { kName, kRegister, kLabel, kConstant };

  Kind kind = Kind::kName;  // a name is a variable, a special register or the sink
  std::string_view text;
  uint64_t value = 0;  // a register's number, a label's statement, or the constant
};

// `a`, `a|b` or `{a, b}`; or the address `[a+offset]` or `[a, {b, c}]`.
struct Argument {
  std::vector<Term> terms;
  bool is_address = false;
  uint64_t offset = 0;
};

struct Statement {
  std::string_view text;
  std::string_view opcode;  // with its modifiers
  std::vector<Argument> arguments;
  Argument guard;  // empty if there is none
  bool guard_is_negated = false;
  bool is_labelled = false;
  int source = -1;
};

struct SourceLine {
  std::string_view file;
  uint64_t line;
  int inlined_at;  // another source line, or -1
};

struct Variable {
  std::string_view name;
  uint32_t alignment = 1;
  uint32_t bytes = 0;  // 0 for dynamic shared memory
};

enum class RegisterType : uint8_t { kWord, kWide, kPredicate };

struct Entry {
  std::vector<Variable> parameters;
  std::vector<Variable> shared;
  std::vector<Variable> local;
  std::vector<RegisterType> registers;
  std::vector<Statement> statements;
  std::vector<SourceLine> sources;
};

// Only indexes the text: most of a module's kernels are never launched.
class Module {
 public:
  explicit Module(std::string_view text);

  // From the kernel's parameters on.
  std::string_view text_of(std::string_view kernel) const;
  Entry parse_entry(std::string_view text) const;

 private:
  std::map<std::string_view, std::string_view> entries_;  // all the text after each name
  std::map<uint64_t, std::string_view> files_;
  std::vector<Variable> shared_;
};

}  // namespace ptxsim
