// The tuples of heedful/_frameworks/stand_ins.py, which stand in for arrays.
#pragma once

#include "binding/object.hpp"
#include "binding/values.hpp"

namespace heedful::python {

Object heads_first(PyObject* array);

// Each returns the array inside its kind of stand-in, or null for any other value.
PyObject* array_of_heads_first(PyObject* value);
PyObject* array_of_placeholder(PyObject* value);

// Returns a tensor with a Placeholder's shape and type, and with no strides or device.
heedful_tensor read_placeholder(Argument placeholder);

}  // namespace heedful::python
