// One call from Python: its arrays as tensors of the C ABI, the memory that it allocates, and where it runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "binding/dtypes.hpp"
#include "binding/framework.hpp"
#include "binding/object.hpp"
#include "binding/values.hpp"

namespace heedful::python {

enum class Role : uint8_t {
  kInput,    // copied if the library refuses its layout
  kCache,    // read where it is
  kWritten,  // written where it is
  kResult,   // allocated by the call
};

// Functions that take a `slot` fill it, or leave it absent for None. Slots must stay in place during the call.
class Call {
 public:
  // The leading array decides the device, the stream and the type of the results.
  Call(Argument leader, Role role, heedful_tensor& slot, PyObject* backend);

  // `types` is the advice for a type that the C ABI cannot name. The library judges the others.
  void add(Argument array, Role role, heedful_tensor& slot, std::string_view types = kFloatTypes) {
    if (given(array.value)) require(array, role, slot, types);
  }
  void require(Argument array, Role role, heedful_tensor& slot, std::string_view types = kFloatTypes);
  // Also takes int64, lists, and a plain int, which stands for an array of `shape` filled with it.
  void add_indices(Argument indices, heedful_tensor& slot, std::span<const int64_t> shape = {});
  void add_factor(Argument factor, heedful_factor& slot);
  // The caller's array or, for None, a contiguous one that has no memory until allocate_results.
  void add_output(Argument array, heedful_dtype dtype, std::span<const int64_t> shape, heedful_tensor& slot);
  void allocate_results();
  // The array behind an output.
  Object result(const heedful_tensor& slot) const;

  // The memory of a contiguous array of any type.
  std::span<std::byte> bytes_of(Argument array, Role role);
  void use_workspace(std::span<std::byte> memory);
  void allocate_workspace(size_t bytes);
  Object allocate_bytes(size_t bytes) const;

  // For arguments that the C ABI's messages name with this prefix, and Python without it.
  void omit_prefix(std::string_view prefix) { omitted_prefix_ = prefix; }

  const heedful_execution* execution() const { return &execution_; }

  // Calls a function of the C ABI until it no longer refuses a layout that a copy can cure.
  template <class Function>
  void ask(const Function& function) {
    while (!succeeded(function())) {
    }
  }

  // The same for a function that computes.
  template <class Function>
  void run(const Function& function) {
    prepare_launch();
    ask([&] { return on_gpu() ? function() : without_gil(function); });
    settle_launch();
  }

 private:
  struct Operand {
    const char* name;
    Role role;
    heedful_tensor* slot;
    const Framework* framework;
    Object array;
    bool ours = false;    // made by this call
    bool padded = false;  // the array's last axis is longer than the slot's
  };

  bool on_gpu() const { return leader_->device.kind == HEEDFUL_DEVICE_CUDA; }
  PyObject* like() const { return operands_.front().array.get(); }
  const Framework& framework_of(Argument array, std::string_view expected) const;
  void record(Operand operand, const ArrayView& view);
  void record_own(const char* name, Object array, const Framework& framework, heedful_tensor& slot);
  void allocate(Operand& result);
  bool succeeded(heedful_status status);
  void cure_layout(Operand& operand, std::string_view complaint);
  void prepare_launch();
  void settle_launch() const;

  const heedful_tensor* leader_;
  const Framework* framework_ = nullptr;
  std::vector<Operand> operands_;
  Scratch workspace_;
  heedful_execution execution_ = versioned<heedful_execution>();
  std::string_view omitted_prefix_;
  bool warned_ = false;
};

inline std::span<const int64_t> shape_of(const heedful_tensor& tensor, int32_t dropped_axes = 0) {
  return {tensor.shape, static_cast<size_t>(tensor.rank > dropped_axes ? tensor.rank - dropped_axes : 0)};
}

}  // namespace heedful::python
