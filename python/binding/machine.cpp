#include "binding/machine.hpp"

#include <cstdint>
#include <map>

#include "binding/values.hpp"

namespace heedful::python {
namespace {

// Each GPU has a record. Records are never freed, since captured graphs point at them. The GIL guards the maps.
using Records = std::map<int32_t, heedful_error_record*>;

Records& error_records() {
  static Records records;
  return records;
}

heedful_error_record* find_or_create(Records& records, heedful_device gpu) {
  if (const auto found = records.find(gpu.index); found != records.end()) return found->second;
  heedful_error_record* record = nullptr;
  check(heedful_error_record_create(gpu, &record));
  return records[gpu.index] = record;
}

void wait_and_report(heedful_device gpu, heedful_error_record* record) {
  check(without_gil([&] { return heedful_check_errors(gpu, record); }));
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

heedful_error_record* error_record(heedful_device gpu) { return find_or_create(error_records(), gpu); }

Object check_errors() {
  for (const auto& [index, record] : error_records()) wait_and_report({HEEDFUL_DEVICE_CUDA, index}, record);
  return none();
}

Object wait_for_gpu(PyObject* gpu) {
  static Records always_clean;
  const heedful_device device{HEEDFUL_DEVICE_CUDA, to_int32({"gpu", gpu})};
  wait_and_report(device, find_or_create(always_clean, device));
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
