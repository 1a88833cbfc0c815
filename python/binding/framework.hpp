// The library that an array belongs to. Its Python side, in heedful/_frameworks, does everything rare; what every
// call needs goes through DLPack's C exchange API where the library has it, since a Python call costs a microsecond.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "binding/object.hpp"
#include "binding/values.hpp"

namespace heedful::python {

struct ArrayView {
  heedful_tensor tensor{};  // its dtype may be one that the C ABI lacks (dtypes.hpp)
  int32_t element_bytes = 0;
  bool writable = true;
  bool whole_strides = true;  // NumPy's count bytes, and need not be multiples of the element's size
};

// Device memory for one call, which goes back to a stream-ordered allocator.
struct Scratch {
  struct Deleter {
    void operator()(DLManagedTensorVersioned* tensor) const { tensor->deleter(tensor); }
  };

  void* data = nullptr;
  Object array;
  std::unique_ptr<DLManagedTensorVersioned, Deleter> tensor;
};

class Framework {
 public:
  // Null if `value` is no array. The result lives as long as the process.
  static const Framework* of(PyObject* value);

  Framework(Object adapter, PyObject* array_type);

  PyObject* adapter() const { return adapter_.get(); }
  bool settles_launches() const { return settles_launches_; }

  // Raises if the library is recording a graph, in which this call would be missing.
  void refuse_tracing(const char* name) const;
  ArrayView view(Argument array) const;
  // What PyTorch keeps beside a tensor's memory, and no view tells. A negated one holds its values' negatives.
  bool requires_grad(PyObject* array) const;
  bool is_negated(PyObject* array) const;
  // Tells the library that an array's contents change.
  void note_write(PyObject* array) const;
  void* current_stream(heedful_device device) const;
  // Contiguous arrays on the device of `like`.
  Object empty_like(PyObject* like) const;
  Object empty(PyObject* like, const heedful_tensor& description) const;
  Object empty_bytes(PyObject* like, size_t bytes) const;
  Scratch scratch(PyObject* like, heedful_device device, size_t bytes) const;

 private:
  bool view_directly(Argument array, ArrayView& view) const;

  Object adapter_;
  Object export_;
  Object empty_like_;
  Object empty_;
  Object note_write_;
  Object tracing_probes_;
  Object forward_ad_;
  bool has_tensor_flags_;
  bool settles_launches_;
  const DLPackExchangeAPI* exchange_;  // may be null
};

}  // namespace heedful::python
