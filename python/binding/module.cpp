// heedful._native: the module's table of functions, and the boundary that no C++ exception crosses.
#include <array>
#include <new>
#include <span>
#include <utility>

#include "binding/machine.hpp"
#include "binding/operations.hpp"
#include "core/packed.hpp"

namespace heedful::python {
namespace {

void require_count(Py_ssize_t count, size_t expected) {
  if (static_cast<size_t>(count) != expected) raise(PyExc_TypeError, "expected ", expected, " arguments, got ", count);
}

Object invoke(Object (*function)(), PyObject* const* /*values*/, Py_ssize_t count) {
  require_count(count, 0);
  return function();
}

Object invoke(Object (*function)(PyObject*), PyObject* const* values, Py_ssize_t count) {
  require_count(count, 1);
  return function(values[0]);
}

template <size_t kCount>
Object invoke(Object (*function)(std::span<PyObject* const, kCount>), PyObject* const* values, Py_ssize_t count) {
  require_count(count, kCount);
  return function(std::span<PyObject* const, kCount>(values, kCount));
}

template <Operations kOperation>
Object invoke(Object (*function)(Arguments<kOperation>), PyObject* const* values, Py_ssize_t count) {
  constexpr size_t kCount = Arguments<kOperation>::count();
  require_count(count, kCount);
  return function(Arguments<kOperation>(values));
}

// Returns the table's rows for one public function, as a dict from each name to its kind.
Object parameters(PyObject* function) {
  const auto operation = static_cast<Operations>(to_choice({"function", function}, {{"attention", kAttention},
                                                                                    {"mla_decode", kMla},
                                                                                    {"attention_packed", kPacked},
                                                                                    {"pack_q", kPackQ},
                                                                                    {"pack_kv", kPackKv},
                                                                                    {"append_kv", kAppendKv},
                                                                                    {"append_records", kAppendRecords},
                                                                                    {"apply_rotary", kApplyRotary},
                                                                                    {"merge_states", kMerge}}));
  Object kinds = Object::adopt(PyDict_New());
  for (const Parameter& row : kParameters) {
    if ((row.operations & operation) != 0) call_method(kinds.get(), "setdefault", "ss", row.name, row.kind);
  }
  return kinds;
}

template <auto kFunction>
PyObject* guarded(PyObject* /*module*/, PyObject* const* values, Py_ssize_t count) {
  try {
    return invoke(kFunction, values, count).release();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

template <auto kFunction>
PyMethodDef method(const char* name) noexcept {
  // Python calls it by the signature that METH_FASTCALL names.
  const auto erased = reinterpret_cast<void (*)()>(&guarded<kFunction>);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

PyObject* create_module() {
  static std::array methods = {
      method<attention>("attention"),
      method<explain>("explain"),
      method<update_plan>("update_plan"),
      method<attempt_attention>("attempt_attention"),
      method<mla_decode>("mla_decode"),
      method<explain_mla>("explain_mla"),
      method<update_mla_plan>("update_mla_plan"),
      method<pack_q>("pack_q"),
      method<pack_kv>("pack_kv"),
      method<attention_packed>("attention_packed"),
      method<append_kv>("append_kv"),
      method<append_records>("append_records"),
      method<apply_rotary>("apply_rotary"),
      method<merge_states>("merge_states"),
      method<parameters>("parameters"),
      method<check_errors>("check_errors"),
      method<wait_for_gpu>("wait_for_gpu"),
      method<version>("version"),
      method<backends>("backends"),
      method<devices>("devices"),
      method<set_cpu_threads>("set_cpu_threads"),
      PyMethodDef{},
  };
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT, "heedful._native", nullptr, -1, methods.data(), nullptr, nullptr, nullptr, nullptr};
  PyObject* module = PyModule_Create(&definition);
  for (const auto& [name, value] : {std::pair<const char*, long>{"GPU_ROW_ALIGNMENT", core::kGpuRowAlignment},
                                    {"LARGEST_DIM", core::kLargestDim},
                                    {"LARGEST_PACKED_DIM", core::kMaxPackedDim}}) {
    if (module != nullptr && PyModule_AddIntConstant(module, name, value) != 0) Py_CLEAR(module);
  }
  return module;
}

}  // namespace
}  // namespace heedful::python

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): Python dictates the name
PyMODINIT_FUNC PyInit__native() { return heedful::python::create_module(); }
