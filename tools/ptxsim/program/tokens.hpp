// Splits PTX into words, strings and single marks.
#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

#include "ptxsim/fault.hpp"

namespace ptxsim {

// An integer, or a float in hexadecimal.
inline std::optional<uint64_t> parse_number(std::string_view word) {
  if (word.starts_with('-')) {
    const std::optional<uint64_t> size = parse_number(word.substr(1));
    return size ? 0 - *size : size;
  }
  if (word.ends_with('U')) word.remove_suffix(1);
  const bool is_hex = word.size() > 2 && word[0] == '0' && std::string_view("xXfF").find(word[1]) != word.npos;
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(word.begin() + (is_hex ? 2 : 0), word.end(), value, is_hex ? 16 : 10);
  return error == std::errc{} && end == word.end() ? std::optional(value) : std::nullopt;
}

class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { advance(); }

  std::string_view peek() const { return next_; }

  std::string_view take() {
    if (next_.empty()) fail("the PTX ends too soon");
    const std::string_view token = next_;
    advance();
    return token;
  }

  bool take(std::string_view token) {
    if (next_ != token) return false;
    advance();
    return true;
  }

  void need(std::string_view token) {
    if (!take(token)) refuse();
  }

  uint64_t number() {
    const std::optional<uint64_t> value = parse_number(next_);
    if (!value) refuse();
    advance();
    return *value;
  }

  [[noreturn]] void refuse() const { fail("not simulated: the PTX `", next_, rest_.substr(0, rest_.find('\n')), "`"); }

 private:
  static bool is_in_word(char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '.' || letter == '%' || letter == '$' ||
           letter == '-';
  }

  void drop(size_t count) { rest_.remove_prefix(std::min(count, rest_.size())); }

  void advance() {
    for (drop(rest_.find_first_not_of(" \t\n")); rest_.starts_with("//"); drop(rest_.find_first_not_of(" \t\n")))
      drop(rest_.find('\n'));
    size_t length = rest_.starts_with('"') ? rest_.find('"', 1) + 1 : 0;
    while (length < rest_.size() && (is_in_word(rest_[length]) || rest_.substr(length, 2) == "::"))
      length += rest_[length] == ':' ? 2 : 1;
    next_ = rest_.substr(0, std::max<size_t>(length, 1));
    drop(next_.size());
  }

  std::string_view rest_;
  std::string_view next_;
};

}  // namespace ptxsim
