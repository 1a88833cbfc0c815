#include "binding/values.hpp"

#include <algorithm>
#include <limits>
#include <string>

namespace heedful::python {

Object converted(const char* function, Argument argument) {
  return call_function("heedful._frameworks.numbers", function, "Os", argument.value, argument.name);
}

void raise_wrong_type(Argument argument, std::string_view expected) {
  PyErr_Clear();
  raise(PyExc_TypeError, argument.name, ": got ", type_name(argument.value), "; expected ", expected);
}

bool to_flag(Argument argument) {
  if (PyBool_Check(argument.value)) return argument.value == Py_True;
  const Object numpy_bool = attribute(Object::adopt(PyImport_ImportModule("numpy")).get(), "bool_");
  if (PyObject_IsInstance(argument.value, numpy_bool.get()) != 1) raise_wrong_type(argument, "True or False");
  return PyObject_IsTrue(argument.value) == 1;
}

int64_t to_integer(Argument argument) {
  const Object integer =
      PyLong_CheckExact(argument.value) ? Object::share(argument.value) : converted("integer", argument);
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(integer.get(), &overflow);
  if (overflow == 0) return value;
  return overflow > 0 ? std::numeric_limits<int64_t>::max() : std::numeric_limits<int64_t>::min();
}

int32_t to_int32(Argument argument) {
  using Limits = std::numeric_limits<int32_t>;
  return static_cast<int32_t>(std::clamp<int64_t>(to_integer(argument), Limits::min(), Limits::max()));
}

heedful_optional_int to_optional_integer(Argument argument) {
  if (!given(argument.value)) return {};
  return {.present = 1, .value = to_integer(argument)};
}

heedful_optional_real to_optional_real(Argument argument) {
  if (!given(argument.value)) return {};
  const Object real = PyFloat_CheckExact(argument.value) ? Object::share(argument.value) : converted("real", argument);
  return {.present = 1, .value = PyFloat_AsDouble(real.get())};
}

const char* to_optional_text(Argument argument) {
  if (!given(argument.value)) return nullptr;
  if (!PyUnicode_Check(argument.value)) raise_wrong_type(argument, "a str");
  const std::string_view text = text_of(argument.value);
  if (text.find('\0') != std::string_view::npos) {
    raise(PyExc_ValueError, argument.name, ": got ", repr(argument.value), "; expected no null character");
  }
  return text.data();  // NOLINT(bugprone-suspicious-stringview-data-usage): it ends in a null
}

Pair to_pair(Argument argument, const char* expected) {
  if (!PyTuple_Check(argument.value) && !PyList_Check(argument.value)) raise_wrong_type(argument, expected);
  const Py_ssize_t size = PySequence_Size(argument.value);
  if (size != 2) raise(PyExc_ValueError, argument.name, ": got ", size, " values; expected ", expected);
  return {Object::adopt(PySequence_GetItem(argument.value, 0)), Object::adopt(PySequence_GetItem(argument.value, 1))};
}

int32_t to_choice(Argument argument, std::initializer_list<Choice> choices) {
  const bool is_text = PyUnicode_Check(argument.value);
  if (is_text) {
    const std::string_view word = text_of(argument.value);
    for (const Choice& choice : choices) {
      if (choice.word == word) return choice.value;
    }
  }
  std::string words;
  for (const Choice& choice : choices) words += core::concat(words.empty() ? "'" : " or '", choice.word, "'");
  if (!is_text) raise_wrong_type(argument, words);
  raise(PyExc_ValueError, argument.name, ": got ", repr(argument.value), "; expected ", words);
}

}  // namespace heedful::python
