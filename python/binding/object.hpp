// Python objects and exceptions in C++ terms. Only the limited API is used, so one binary serves CPython 3.10 on.
#pragma once

#include <Python.h>

#include <exception>
#include <string>
#include <string_view>
#include <utility>

#include "core/error.hpp"
#include "heedful/heedful.h"

namespace heedful::python {

// Unwinds to the module's boundary. The Python exception is already set.
class PythonError : public std::exception {};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void raise(PyObject* type, const Parts&... parts) {
  PyErr_SetString(type, core::concat(parts...).c_str());
  throw PythonError();
}

// An owning reference.
class Object {
 public:
  Object() = default;
  Object(const Object& other) : pointer_(other.pointer_) { Py_XINCREF(pointer_); }
  Object(Object&& other) noexcept : pointer_(other.release()) {}
  Object& operator=(Object other) noexcept {
    std::swap(pointer_, other.pointer_);
    return *this;
  }
  ~Object() { Py_XDECREF(pointer_); }

  // Takes what a function of the C API returned: a new reference, or null with an exception set.
  static Object adopt(PyObject* result) {
    if (result == nullptr) throw PythonError();
    return Object(result);
  }
  static Object share(PyObject* borrowed) {
    Py_INCREF(borrowed);
    return Object(borrowed);
  }

  PyObject* get() const { return pointer_; }
  PyObject* release() { return std::exchange(pointer_, nullptr); }
  explicit operator bool() const { return pointer_ != nullptr; }

 private:
  explicit Object(PyObject* pointer) : pointer_(pointer) {}

  PyObject* pointer_ = nullptr;
};

inline Object none() { return Object::share(Py_None); }
inline bool given(PyObject* argument) { return argument != Py_None; }

inline Object attribute(PyObject* owner, const char* name) {
  return Object::adopt(PyObject_GetAttrString(owner, name));
}

// `format` is Py_BuildValue's.
template <class... Arguments>
Object call_method(PyObject* owner, const char* name, const char* format, Arguments... arguments) {
  return Object::adopt(PyObject_CallMethod(owner, name, format, arguments...));
}

// For the package's own functions, on paths that are not the usual one.
template <class... Arguments>
Object call_function(const char* module, const char* name, const char* format, Arguments... arguments) {
  return call_method(Object::adopt(PyImport_ImportModule(module)).get(), name, format, arguments...);
}

// Valid while `string` lives, and followed by a null byte.
inline std::string_view text_of(PyObject* string) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(string, &size);
  if (text == nullptr) throw PythonError();
  return {text, static_cast<size_t>(size)};
}

inline std::string type_name(PyObject* value) {
  return std::string(text_of(attribute(Object::adopt(PyObject_Type(value)).get(), "__name__").get()));
}

inline std::string repr(PyObject* value) { return std::string(text_of(Object::adopt(PyObject_Repr(value)).get())); }

inline PyObject* exception_for(heedful_status status) {
  if (status == HEEDFUL_INVALID_TYPE) return PyExc_TypeError;
  return status == HEEDFUL_RUNTIME_ERROR ? PyExc_RuntimeError : PyExc_ValueError;
}

inline void check(heedful_status status) {
  if (status != HEEDFUL_OK) raise(exception_for(status), heedful_last_error());
}

// Lets other Python threads run during a function of the C ABI, none of which throws.
template <class Function>
heedful_status without_gil(const Function& function) {
  PyThreadState* thread = PyEval_SaveThread();
  const heedful_status status = function();
  PyEval_RestoreThread(thread);
  return status;
}

// HEEDFUL_INIT, without the warning about fields left out.
template <class Struct>
Struct versioned() {
  Struct value{};
  value.struct_size = sizeof(Struct);
  return value;
}

}  // namespace heedful::python
