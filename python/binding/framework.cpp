#include "binding/framework.hpp"

#include <deque>
#include <string>
#include <utility>

#include "binding/dtypes.hpp"

namespace heedful::python {
namespace {

template <class... Arguments>
Object call(const Object& function, Arguments... arguments) {
  return Object::adopt(PyObject_CallFunctionObjArgs(function.get(), arguments..., nullptr));
}

Object tuple_of(const int64_t* values, int32_t count) {
  Object tuple = Object::adopt(PyTuple_New(count));
  for (int32_t index = 0; index < count; ++index) {
    PyTuple_SetItem(tuple.get(), index, Object::adopt(PyLong_FromLongLong(values[index])).release());
  }
  return tuple;
}

const DLPackExchangeAPI* find_exchange_api(PyObject* array_type) {
  PyObject* capsule = PyObject_GetAttrString(array_type, "__dlpack_c_exchange_api__");
  const void* table = capsule == nullptr ? nullptr : PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  Py_XDECREF(capsule);
  PyErr_Clear();
  const auto* api = static_cast<const DLPackExchangeAPI*>(table);
  const bool usable = api != nullptr && api->header.version.major == DLPACK_MAJOR_VERSION &&
                      api->dltensor_from_py_object_no_sync != nullptr;
  return usable ? api : nullptr;
}

void set_rank(const char* name, int64_t rank, ArrayView& view) {
  if (rank > HEEDFUL_MAX_RANK) {
    raise(PyExc_ValueError, name, ": got an array of ", rank, " axes; expected at most 4");
  }
  view.tensor.rank = static_cast<int32_t>(rank);
}

bool is_supported(DLDevice device) { return device.device_type == kDLCPU || device.device_type == kDLCUDA; }

void read_dlpack(const char* name, const DLTensor& source, ArrayView& view) {
  heedful_tensor& tensor = view.tensor;
  set_rank(name, source.ndim, view);
  tensor.data = static_cast<char*>(source.data) + source.byte_offset;
  if (source.device.device_type == kDLCUDA) tensor.device = {HEEDFUL_DEVICE_CUDA, source.device.device_id};
  tensor.dtype = dtype_from(source.dtype);
  view.element_bytes = source.dtype.bits * source.dtype.lanes / 8;
  int64_t dense_stride = 1;
  for (int32_t axis = source.ndim - 1; axis >= 0; --axis) {
    tensor.shape[axis] = source.shape[axis];
    tensor.strides[axis] = source.strides != nullptr ? source.strides[axis] : dense_stride;
    if (source.strides == nullptr) dense_stride *= source.shape[axis];
  }
}

// The capsule stays unconsumed: the array, which the call holds, keeps the memory alive.
void read_capsule(const char* name, PyObject* capsule, ArrayView& view) {
  const auto* managed = static_cast<const DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  if (managed == nullptr) throw PythonError();
  if (!is_supported(managed->dl_tensor.device)) {
    raise(PyExc_ValueError, name, ": got an array on DLPack device type ", managed->dl_tensor.device.device_type,
          "; expected the CPU or a CUDA GPU");
  }
  read_dlpack(name, managed->dl_tensor, view);
  view.writable = false;
}

void set_axis(int32_t axis, int64_t extent, int64_t byte_stride, ArrayView& view) {
  if (view.element_bytes == 0) return;  // such a type is refused
  view.tensor.shape[axis] = extent;
  view.tensor.strides[axis] = byte_stride / view.element_bytes;
  if (extent > 1 && byte_stride % view.element_bytes != 0) view.whole_strides = false;
}

// `pair` is a heedful._frameworks.base.ArrayStruct.
void read_array_struct(const char* name, PyObject* pair, ArrayView& view) {
  struct ArrayInterface {  // version 3 of NumPy's array interface protocol
    int two;
    int rank;
    char kind;
    int element_bytes;
    int flags;
    const Py_intptr_t* shape;
    const Py_intptr_t* byte_strides;
    void* data;
  };
  constexpr int kWritable = 0x400;
  const auto* source = static_cast<const ArrayInterface*>(PyCapsule_GetPointer(PyTuple_GetItem(pair, 0), nullptr));
  if (source == nullptr) throw PythonError();
  set_rank(name, source->rank, view);
  view.tensor.data = source->data;
  view.tensor.dtype = dtype_from(text_of(PyTuple_GetItem(pair, 1)));
  view.element_bytes = source->element_bytes;
  view.writable = (source->flags & kWritable) != 0;
  for (int axis = 0; axis < source->rank; ++axis) set_axis(axis, source->shape[axis], source->byte_strides[axis], view);
}

// `fields` is a heedful._frameworks.base.Fields.
void read_fields(const char* name, PyObject* fields, ArrayView& view) {
  PyObject* address = nullptr;
  int gpu = 0;
  const char* dtype = nullptr;
  PyObject* shape = nullptr;
  PyObject* byte_strides = nullptr;
  if (PyArg_ParseTuple(fields, "OisiOO", &address, &gpu, &dtype, &view.element_bytes, &shape, &byte_strides) == 0) {
    throw PythonError();
  }
  heedful_tensor& tensor = view.tensor;
  set_rank(name, PyTuple_Size(shape), view);
  tensor.data = PyLong_AsVoidPtr(address);
  if (gpu >= 0) tensor.device = {HEEDFUL_DEVICE_CUDA, gpu};
  tensor.dtype = dtype_from(dtype);
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    const auto entry = [&](PyObject* tuple) { return PyLong_AsLongLong(PyTuple_GetItem(tuple, axis)); };
    set_axis(axis, entry(shape), entry(byte_strides), view);
  }
  if (PyErr_Occurred() != nullptr) throw PythonError();
}

// Only inside torch.autograd.forward_ad.dual_level() can a tensor have a tangent.
bool may_have_tangents(const Object& forward_ad) {
  static PyObject* const name = PyUnicode_InternFromString("_current_level");
  return PyLong_AsLong(Object::adopt(PyObject_GetAttr(forward_ad.get(), name)).get()) >= 0;
}

}  // namespace

const Framework* Framework::of(PyObject* value) {
  struct Entry {
    Object type;
    Framework framework;
  };
  // The entries are never destroyed, since the interpreter is gone by then. The GIL guards them.
  static auto* const entries = new std::deque<Entry>();  // NOLINT(cppcoreguidelines-owning-memory)

  if (PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyList_CheckExact(value)) return nullptr;
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(value));
  for (const Entry& entry : *entries) {
    if (entry.type.get() == type) return &entry.framework;
  }
  Object adapter = call_function("heedful._frameworks", "adapter_for", "(O)", value);
  if (!given(adapter.get())) return nullptr;
  Entry entry{.type = Object::share(type), .framework = Framework(std::move(adapter), type)};
  return &entries->emplace_back(std::move(entry)).framework;
}

Framework::Framework(Object adapter, PyObject* array_type)
    : adapter_(std::move(adapter)),
      export_(attribute(adapter_.get(), "export")),
      empty_like_(attribute(adapter_.get(), "empty_like")),
      empty_(attribute(adapter_.get(), "empty")),
      note_write_(attribute(adapter_.get(), "note_write")),
      tracing_probes_(attribute(adapter_.get(), "tracing_probes")),
      forward_ad_(attribute(adapter_.get(), "forward_ad")),
      has_tensor_flags_(attribute(adapter_.get(), "has_tensor_flags").get() == Py_True),
      settles_launches_(attribute(adapter_.get(), "settles_launches").get() == Py_True),
      exchange_(attribute(adapter_.get(), "uses_exchange_api").get() == Py_True ? find_exchange_api(array_type)
                                                                                : nullptr) {}

void Framework::refuse_tracing(const char* name) const {
  const Py_ssize_t probes = PyTuple_Size(tracing_probes_.get());
  for (Py_ssize_t index = 0; index < probes; ++index) {
    const Object answer = Object::adopt(PyObject_CallNoArgs(PyTuple_GetItem(tracing_probes_.get(), index)));
    if (PyObject_IsTrue(answer.get()) != 0) call_method(adapter(), "refuse_tracing", "(s)", name);
  }
}

// Returns false for an array that the adapter must look at, which holds the rules and the messages for unusual arrays.
bool Framework::view_directly(Argument array, ArrayView& view) const {
  if (exchange_ == nullptr || may_have_tangents(forward_ad_)) return false;
  DLTensor source;  // NOLINT(cppcoreguidelines-pro-type-member-init): the library fills it
  if (exchange_->dltensor_from_py_object_no_sync(array.value, &source) != 0) {
    PyErr_Clear();
    return false;
  }
  if (source.data == nullptr || !is_supported(source.device)) return false;
  read_dlpack(array.name, source, view);
  return true;
}

ArrayView Framework::view(Argument array) const {
  ArrayView view;
  if (view_directly(array, view)) return view;
  const Object exported = call(export_, array.value, Object::adopt(PyUnicode_FromString(array.name)).get());
  if (!PyTuple_Check(exported.get())) {
    read_capsule(array.name, exported.get(), view);
  } else if (PyTuple_Size(exported.get()) == 2) {
    read_array_struct(array.name, exported.get(), view);
  } else {
    read_fields(array.name, exported.get(), view);
  }
  return view;
}

bool Framework::requires_grad(PyObject* array) const {
  static PyObject* const name = PyUnicode_InternFromString("requires_grad");
  return has_tensor_flags_ && Object::adopt(PyObject_GetAttr(array, name)).get() == Py_True;
}

bool Framework::is_negated(PyObject* array) const {
  static PyObject* const name = PyUnicode_InternFromString("is_neg");
  return has_tensor_flags_ && Object::adopt(PyObject_CallMethodObjArgs(array, name, nullptr)).get() == Py_True;
}

void Framework::note_write(PyObject* array) const { call(note_write_, array); }

void* Framework::current_stream(heedful_device device) const {
  if (exchange_ == nullptr) return PyLong_AsVoidPtr(call_method(adapter(), "stream", "(i)", device.index).get());
  void* stream = nullptr;
  if (exchange_->current_work_stream(kDLCUDA, device.index, &stream) != 0) throw PythonError();
  return stream;
}

// Results come from the adapter, not from the exchange API: PyTorch takes a tensor that arrives by DLPack for foreign
// memory, which cannot be resized and on which record_stream does nothing.
Object Framework::empty_like(PyObject* like) const { return call(empty_like_, like); }

Object Framework::empty(PyObject* like, const heedful_tensor& description) const {
  const Object dtype = Object::adopt(PyUnicode_FromString(name_of(description.dtype)));
  return call(empty_, like, tuple_of(description.shape, description.rank).get(), dtype.get());
}

Object Framework::empty_bytes(PyObject* like, size_t bytes) const {
  return call_method(adapter(), "empty", "O(n)s", like, static_cast<Py_ssize_t>(bytes), "uint8");
}

Scratch Framework::scratch(PyObject* like, heedful_device device, size_t bytes) const {
  Scratch scratch;
  auto size = static_cast<int64_t>(bytes);
  if (exchange_ != nullptr) {
    DLTensor prototype{.data = nullptr,
                       .device = {device.kind == HEEDFUL_DEVICE_CUDA ? kDLCUDA : kDLCPU, device.index},
                       .ndim = 1,
                       .dtype = {.code = kDLUInt, .bits = 8, .lanes = 1},
                       .shape = &size,
                       .strides = nullptr,
                       .byte_offset = 0};
    DLManagedTensorVersioned* tensor = nullptr;
    const auto ignore_error = [](void*, const char*, const char*) {};
    // On failure the adapter tries again below, and raises the library's own out-of-memory error.
    if (exchange_->managed_tensor_allocator(&prototype, &tensor, nullptr, ignore_error) == 0) {
      scratch.tensor.reset(tensor);
      scratch.data = static_cast<char*>(tensor->dl_tensor.data) + tensor->dl_tensor.byte_offset;
      return scratch;
    }
  }
  scratch.array = empty_bytes(like, bytes);
  scratch.data = view({"workspace", scratch.array.get()}).tensor.data;
  return scratch;
}

}  // namespace heedful::python
