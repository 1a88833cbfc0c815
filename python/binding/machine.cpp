#include "binding/machine.hpp"

#include <cstdint>
#include <set>

#include "binding/values.hpp"

namespace heedful::python {
namespace {

// The GIL guards it.
std::set<int32_t>& gpus_in_use() {
  static std::set<int32_t> indices;
  return indices;
}

const char* kind_name(int32_t kind) { return kind == HEEDFUL_DEVICE_CUDA ? "cuda" : "cpu"; }

template <class Describe>
Object list_of(int32_t count, const Describe& describe) {
  Object list = Object::adopt(PyList_New(count));
  for (int32_t index = 0; index < count; ++index) {
    PyList_SetItem(list.get(), index, Object::adopt(describe(index)).release());
  }
  return list;
}

}  // namespace

heedful_error_record* error_record(heedful_device gpu) {
  heedful_error_record* record = nullptr;
  check(heedful_context_record(gpu, &record));
  gpus_in_use().insert(gpu.index);
  return record;
}

Object check_errors() {
  for (const int32_t index : gpus_in_use()) {
    check(without_gil([&] { return heedful_check_context_records({HEEDFUL_DEVICE_CUDA, index}); }));
  }
  return none();
}

Object wait_for_gpu(PyObject* gpu) {
  const heedful_device device{HEEDFUL_DEVICE_CUDA, to_int32({"gpu", gpu})};
  heedful_error_record clean{};
  check(without_gil([&] { return heedful_check_errors(device, &clean); }));
  return none();
}

Object version() { return Object::adopt(PyUnicode_FromString(heedful_version())); }

Object backends() {
  return list_of(heedful_backend_count(), [](int32_t index) {
    auto info = versioned<heedful_backend_info>();
    check(heedful_backend_describe(index, &info));
    return Py_BuildValue("ssNNs", info.name, kind_name(info.device_kind), PyBool_FromLong(info.built),
                         PyBool_FromLong(info.usable), info.detail);
  });
}

Object devices() {
  return list_of(heedful_device_count(), [](int32_t index) {
    auto info = versioned<heedful_device_info>();
    check(heedful_device_describe(index, &info));
    return Py_BuildValue("sisiiK", kind_name(info.device.kind), info.device.index, info.name, info.processors,
                         info.compute_capability, static_cast<unsigned long long>(info.memory_bytes));
  });
}

Object set_cpu_threads(PyObject* threads) {
  check(heedful_set_cpu_threads(to_int32({"threads", threads})));
  return none();
}

}  // namespace heedful::python
