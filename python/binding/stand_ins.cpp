#include "binding/stand_ins.hpp"

#include <cstdint>

#include "binding/options.hpp"

namespace heedful::python {
namespace {

enum PlaceholderField : uint8_t { kShape, kDtype, kLike };

// `type` caches the class. An initialiser could deadlock, since importing may release the GIL.
PyTypeObject* stand_in_class(const char* name, PyObject*& type) {
  if (type == nullptr) {
    type = attribute(Object::adopt(PyImport_ImportModule("heedful._frameworks.stand_ins")).get(), name).release();
  }
  return reinterpret_cast<PyTypeObject*>(type);
}

PyTypeObject* heads_first_class() {
  static PyObject* type = nullptr;
  return stand_in_class("HeadsFirst", type);
}

PyTypeObject* placeholder_class() {
  static PyObject* type = nullptr;
  return stand_in_class("Placeholder", type);
}

}  // namespace

Object heads_first(PyObject* array) {
  Object stand_in = Object::adopt(PyType_GenericAlloc(heads_first_class(), 1));
  PyTuple_SetItem(stand_in.get(), 0, Object::share(array).release());
  return stand_in;
}

PyObject* array_of_heads_first(PyObject* value) {
  return PyTuple_Check(value) && Py_TYPE(value) == heads_first_class() ? PyTuple_GetItem(value, 0) : nullptr;
}

PyObject* array_of_placeholder(PyObject* value) {
  return PyTuple_Check(value) && Py_TYPE(value) == placeholder_class() ? PyTuple_GetItem(value, kLike) : nullptr;
}

heedful_tensor read_placeholder(Argument placeholder) {
  const Argument shape{placeholder.name, PyTuple_GetItem(placeholder.value, kShape)};
  if (!PyTuple_Check(shape.value) && !PyList_Check(shape.value)) {
    raise_wrong_type(shape, "a tuple or list of ints as the Placeholder's shape");
  }
  const Py_ssize_t rank = PySequence_Size(shape.value);
  if (rank > HEEDFUL_MAX_RANK) {
    raise(PyExc_ValueError, shape.name, ": got a Placeholder of ", rank, " axes; expected at most 4");
  }
  heedful_tensor tensor{};
  tensor.rank = static_cast<int32_t>(rank);
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = to_integer({shape.name, Object::adopt(PySequence_GetItem(shape.value, axis)).get()});
  }
  tensor.dtype = to_dtype({placeholder.name, PyTuple_GetItem(placeholder.value, kDtype)}, /*may_be_bytes=*/true);
  return tensor;
}

}  // namespace heedful::python
