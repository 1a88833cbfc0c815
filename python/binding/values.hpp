// Arguments that are read on the host. Each function raises TypeError or ValueError naming the argument.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "binding/object.hpp"

namespace heedful::python {

struct Argument {
  const char* name;
  PyObject* value;
};

inline bool given(Argument argument) { return given(argument.value); }

// `function`, in heedful._frameworks.numbers, makes a plain value of whatever stands for one, or raises.
Object converted(const char* function, Argument argument);
[[noreturn]] void raise_wrong_type(Argument argument, std::string_view expected);

bool to_flag(Argument argument);
// These two saturate.
int64_t to_integer(Argument argument);
int32_t to_int32(Argument argument);
heedful_optional_int to_optional_integer(Argument argument);
heedful_optional_real to_optional_real(Argument argument);
// Null for None; otherwise valid while the argument lives.
const char* to_optional_text(Argument argument);

using Pair = std::array<Object, 2>;

Pair to_pair(Argument argument, const char* expected);

// The fields of a named tuple, under their `names`. They are valid while the tuple lives.
template <size_t kCount>
// NOLINTNEXTLINE(modernize-avoid-c-arrays): only an array lets a braced list give its size
std::array<Argument, kCount> to_fields(Argument tuple, const char* expected, const char* const (&names)[kCount]) {
  if (!PyTuple_Check(tuple.value) || PyTuple_Size(tuple.value) != kCount) raise_wrong_type(tuple, expected);
  std::array<Argument, kCount> fields{};
  for (size_t index = 0; index < kCount; ++index) {
    fields[index] = {names[index], PyTuple_GetItem(tuple.value, static_cast<Py_ssize_t>(index))};
  }
  return fields;
}

struct Choice {
  std::string_view word;
  int32_t value;
};

int32_t to_choice(Argument argument, std::initializer_list<Choice> choices);

}  // namespace heedful::python
