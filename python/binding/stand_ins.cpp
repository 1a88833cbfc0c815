#include "binding/stand_ins.hpp"

#include <cstdint>

#include "binding/options.hpp"

namespace heedful::python {
namespace {

enum PlaceholderField : uint8_t { kShape, kDtype, kLike };

// `type` caches the class. An initialiser could deadlock, since importing may release the GIL.
bool is_stand_in(PyObject* value, const char* name, PyObject*& type) {
  if (!PyTuple_Check(value)) return false;
  if (type == nullptr) {
    type = attribute(Object::adopt(PyImport_ImportModule("heedful._frameworks.stand_ins")).get(), name).release();
  }
  return reinterpret_cast<PyObject*>(Py_TYPE(value)) == type;
}

}  // namespace

PyObject* array_of_heads_first(PyObject* value) {
  static PyObject* type = nullptr;
  return is_stand_in(value, "HeadsFirst", type) ? PyTuple_GetItem(value, 0) : nullptr;
}

PyObject* array_of_placeholder(PyObject* value) {
  static PyObject* type = nullptr;
  return is_stand_in(value, "Placeholder", type) ? PyTuple_GetItem(value, kLike) : nullptr;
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
