#include "ptxsim/program/syntax.hpp"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <utility>

#include "ptxsim/program/tokens.hpp"

namespace ptxsim {
namespace {

// `.align 8 .b8 name[16]`, or a scalar.
Variable parse_variable(Tokens& tokens) {
  Variable variable;
  if (tokens.take(".align")) variable.alignment = tokens.number();
  const std::optional<uint64_t> bits = parse_number(tokens.take().substr(2));
  if (!bits) tokens.refuse();
  variable.bytes = *bits / 8;
  if (tokens.take(".ptr")) {
    tokens.take(".global");
    if (tokens.take(".align")) tokens.number();
  }
  variable.alignment = std::max(variable.alignment, variable.bytes);
  variable.name = tokens.take();
  if (tokens.take("[")) {
    variable.bytes *= tokens.peek() == "]" ? 0 : tokens.number();
    tokens.need("]");
  }
  return variable;
}

class EntryParser {
 public:
  EntryParser(std::string_view text, const std::map<uint64_t, std::string_view>& files)
      : tokens_(text), files_(files) {}

  Entry parse() && {
    tokens_.need("(");
    for (; tokens_.take(".param"); tokens_.take(",")) entry_.parameters.push_back(parse_variable(tokens_));
    while (tokens_.take() != "{") {  // what is left are hints for ptxas
    }
    parse_scope();
    return std::move(entry_);
  }

 private:
  struct Scope {
    std::unordered_map<std::string_view, Term> names;
    std::unordered_map<std::string_view, uint64_t> ranges;  // the first register of each `%r<100>`
  };

  // A label may follow its uses, so names are looked up when their scope ends. The scopes around it get the rest.
  void parse_scope() {
    Scope scope;
    const size_t first = entry_.statements.size();
    while (!tokens_.take("}")) parse_item(scope);
    for (size_t index = first; index < entry_.statements.size(); ++index) {
      look_up(entry_.statements[index].guard, scope);
      for (Argument& argument : entry_.statements[index].arguments) look_up(argument, scope);
    }
  }

  static void look_up(Argument& argument, const Scope& scope) {
    for (Term& term : argument.terms) {
      if (term.kind != Term::Kind::kName) continue;
      const size_t digits = term.text.find_last_not_of("0123456789") + 1;
      const std::optional<uint64_t> index = parse_number(term.text.substr(digits));
      if (const auto name = scope.names.find(term.text); name != scope.names.end()) {
        term = name->second;
      } else if (const auto range = scope.ranges.find(term.text.substr(0, digits));
                 index && range != scope.ranges.end()) {
        term = {Term::Kind::kRegister, term.text, range->second + *index};
      }
    }
  }

  void parse_item(Scope& scope) {
    if (tokens_.take("{")) return parse_scope();
    if (tokens_.take(".reg")) return parse_registers(scope);
    if (tokens_.take(".loc")) return parse_source_line();
    if (tokens_.take(".shared")) {
      entry_.shared.push_back(parse_variable(tokens_));
    } else if (tokens_.take(".local")) {
      entry_.local.push_back(parse_variable(tokens_));
    } else if (tokens_.take(".pragma")) {
      tokens_.take();
    } else if (tokens_.peek().starts_with('.')) {
      tokens_.refuse();
    } else if (tokens_.peek() != ";") {
      return parse_statement(scope);
    }
    tokens_.need(";");
  }

  void parse_registers(Scope& scope) {
    const std::string_view type_name = tokens_.take();
    const RegisterType type = type_name == ".pred"        ? RegisterType::kPredicate
                              : type_name.ends_with("64") ? RegisterType::kWide
                                                          : RegisterType::kWord;
    do {
      const std::string_view name = tokens_.take();
      const uint64_t first = entry_.registers.size();
      uint64_t count = 1;
      if (tokens_.take("<")) {
        count = tokens_.number();
        tokens_.need(">");
        scope.ranges[name] = first;
      } else {
        scope.names[name] = {Term::Kind::kRegister, name, first};
      }
      entry_.registers.resize(first + count, type);
    } while (tokens_.take(","));
    tokens_.need(";");
  }

  // `.loc 1 20 5, function_name label, inlined_at 2 30 7` names the latest .loc of its caller.
  void parse_source_line() {
    const Position position{tokens_.number(), tokens_.number(), tokens_.number()};
    int inlined_at = -1;
    if (tokens_.take(",")) {
      while (tokens_.take() != "inlined_at") {
      }
      const auto caller = sources_.find({tokens_.number(), tokens_.number(), tokens_.number()});
      if (caller != sources_.end()) inlined_at = caller->second;
    }
    sources_[position] = static_cast<int>(entry_.sources.size());
    entry_.sources.push_back({files_.at(position[0]), position[1], inlined_at});
  }

  void parse_statement(Scope& scope) {
    Statement statement;
    const auto start = tokens_.peek().begin();
    if (tokens_.take("@")) {
      statement.guard_is_negated = tokens_.take("!");
      parse_term(statement.guard);
    }
    statement.opcode = tokens_.take();
    if (tokens_.take(":")) {
      scope.names[statement.opcode] = {Term::Kind::kLabel, statement.opcode, entry_.statements.size()};
      follows_label_ = true;
      return;
    }
    for (; tokens_.peek() != ";"; tokens_.take(",")) statement.arguments.push_back(parse_argument());
    statement.text = {start, tokens_.take().begin()};
    statement.is_labelled = std::exchange(follows_label_, false);
    statement.source = static_cast<int>(entry_.sources.size()) - 1;
    entry_.statements.push_back(std::move(statement));
  }

  Argument parse_argument() {
    Argument argument;
    argument.is_address = tokens_.take("[");
    parse_terms(argument);
    if (tokens_.take("+")) argument.offset = tokens_.number();
    if (tokens_.take("|") || (argument.is_address && tokens_.take(","))) parse_terms(argument);
    if (argument.is_address) tokens_.need("]");
    return argument;
  }

  void parse_terms(Argument& argument) {
    if (!tokens_.take("{")) return parse_term(argument);
    for (; !tokens_.take("}"); tokens_.take(",")) parse_term(argument);
  }

  void parse_term(Argument& argument) {
    const std::string_view text = tokens_.take();
    const std::optional<uint64_t> number = parse_number(text);
    argument.terms.push_back({number ? Term::Kind::kConstant : Term::Kind::kName, text, number.value_or(0)});
  }

  using Position = std::array<uint64_t, 3>;  // file, line, column

  Tokens tokens_;
  const std::map<uint64_t, std::string_view>& files_;
  std::map<Position, int> sources_;
  bool follows_label_ = false;
  Entry entry_;
};

}  // namespace

// nvcc starts each declaration on a line of its own.
Module::Module(std::string_view text) {
  const auto each_directive = [&](std::string_view directive, auto visit) {
    for (size_t at = text.find(directive); at != text.npos; at = text.find(directive, at + 1))
      visit(Tokens(text.substr(at + directive.size())));
  };
  each_directive(".entry ", [&](const Tokens& tokens) { entries_[tokens.peek()] = {tokens.peek().end(), text.end()}; });
  for (const std::string_view directive : {"\n.shared ", "\n.extern .shared ", "\n.weak .shared "})
    each_directive(directive, [&](Tokens tokens) { shared_.push_back(parse_variable(tokens)); });
  each_directive(".file", [&](Tokens tokens) {
    const uint64_t number = tokens.number();
    const std::string_view path = tokens.peek().substr(0, tokens.peek().size() - 1);
    files_[number] = path.substr(path.find_last_of("/\"") + 1);
  });
}

std::string_view Module::text_of(std::string_view kernel) const {
  const auto entry = entries_.find(kernel);
  if (entry == entries_.end()) fail("the PTX has no kernel ", kernel);
  return entry->second.substr(0, entry->second.find(".entry "));
}

Entry Module::parse_entry(std::string_view text) const {
  Entry entry = EntryParser(text, files_).parse();
  const std::string_view body(text.begin(), entry.statements.back().text.end());
  for (const Variable& variable : shared_) {
    const bool is_own = std::ranges::count(entry.shared, variable.name, &Variable::name) != 0;
    if (!is_own && body.find(variable.name) != body.npos) entry.shared.push_back(variable);
  }
  return entry;
}

}  // namespace ptxsim
