// One call from Python: its arrays as tensors of the C ABI, the memory that it allocates, and where it runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "binding/dtypes.hpp"
#include "binding/framework.hpp"
#include "binding/interrupt.hpp"
#include "binding/object.hpp"
#include "binding/values.hpp"

namespace heedful::python {

enum class Role : uint8_t {
  kInput,    // copied if the library refuses its layout
  kCache,    // read where it is
  kWritten,  // written where it is
  kResult,   // allocated by the call
};

// Only a call that computes nothing takes a heedful.Placeholder for an array.
enum class Placeholders : uint8_t { kRefused, kTaken };

// Functions that take a `slot` fill it, or leave it absent for None. Slots must stay in place during the call.
class Call {
 public:
  // The leading array decides the device, the stream and the type of the results.
  Call(Argument leader, Role role, heedful_tensor& slot, Argument backend,
       Placeholders placeholders = Placeholders::kRefused);

  // `types` is the advice for a type that the C ABI cannot name. The library judges the others.
  void add(Argument array, Role role, heedful_tensor& slot, std::string_view types = kFloatTypes) {
    if (given(array.value)) require(array, role, slot, types);
  }
  void require(Argument array, Role role, heedful_tensor& slot, std::string_view types = kFloatTypes);
  enum class Int64 : uint8_t { kConverted, kReadInPlace };
  // Also takes int64, lists, and one integer, which fills an array of `shape`. Returns whether it was one integer.
  bool add_indices(Argument indices, heedful_tensor& slot, std::span<const int64_t> shape = {},
                   Int64 int64 = Int64::kConverted);
  void add_factor(Argument factor, heedful_factor& slot);
  // Takes a number, or an array of one element, which is read at once.
  heedful_optional_real read_real(Argument number);
  // Takes the caller's array or, for None, describes a contiguous one that has no memory until allocate_results.
  void add_output(Argument array, heedful_dtype dtype, std::span<const int64_t> shape, heedful_tensor& slot);
  // Gives a new output the form of the leader, if that came as a HeadsFirst.
  void follow_leader(heedful_tensor& output);
  void allocate_results();
  // The array behind an output.
  Object result(const heedful_tensor& slot) const;

  // The memory of a contiguous array of any type.
  std::span<std::byte> bytes_of(Argument array, Role role);
  void use_workspace(std::span<std::byte> memory);
  void allocate_workspace(size_t bytes);
  Object allocate_bytes(size_t bytes) const;

  // Drops a prefix from the C ABI's messages, for arguments that Python names without it.
  void omit_prefix(std::string_view prefix) { omitted_prefix_ = prefix; }

  // Lets Ctrl-C stop attention that may be long. Each row of `queries` sees at most `max_keys` keys.
  void allow_interrupts(const heedful_tensor& queries, double max_keys);

  const heedful_execution* execution() const { return &execution_; }

  // Whether PyTorch's autograd would record this call.
  bool needs_gradients() const;

  // Calls a function of the C ABI until it no longer refuses a layout that a copy can cure.
  template <class Function>
  void ask(const Function& function) {
    while (!succeeded(function())) {
    }
  }

  // Does the same for a function that computes.
  template <class Function>
  void launch(const Function& function) {
    prepare_launch();
    ask([&] { return on_gpu() ? function() : compute_on_cpu(function); });
    settle_launch();
  }

  // Launches a function that writes the call's outputs and caches, and tells autograd that they depend on its inputs.
  template <class Function>
  void run(const Function& function) {
    tell_autograd("check_targets");
    launch(function);
    tell_autograd("bar_backward");
  }

 private:
  struct Operand {
    const char* name;
    Role role;
    heedful_tensor* slot;
    const Framework* framework;
    Object array;
    bool ours = false;         // made by this call
    bool padded = false;       // the array's last axis is longer than the slot's
    bool heads_first = false;  // the array's two middle axes are in the other order than the slot's
  };

  // If Python's handler for the signal raises nothing, attention starts again, which changes none of its results.
  template <class Function>
  heedful_status compute_on_cpu(const Function& function) {
    if (!interruptible_) return without_gil(function);
    while (true) {
      const heedful_status status = without_gil([&] {
        const InterruptWatch watch;
        execution_.interrupt = watch.flag();
        return function();
      });
      if (status != HEEDFUL_INTERRUPTED) return status;
      if (PyErr_CheckSignals() != 0) throw PythonError();
    }
  }

  bool on_gpu() const { return leader_->device.kind == HEEDFUL_DEVICE_CUDA; }
  PyObject* like() const { return operands_.front().array.get(); }
  const Framework& framework_of(Argument array, std::string_view expected) const;
  void record(Operand operand, const ArrayView& view);
  void record_callers(Argument array, Role role, const Framework& framework, const ArrayView& view,
                      heedful_tensor& slot);
  void record_array(Argument array, Role role, heedful_tensor& slot, std::string_view types);
  void record_heads_first(Argument array, Role role, heedful_tensor& slot, std::string_view types);
  void record_placeholder(Argument placeholder, PyObject* like, heedful_tensor& slot);
  void record_own(const char* name, Object array, const Framework& framework, heedful_tensor& slot);
  void read_indices(Argument indices, heedful_tensor& slot, Int64 int64);
  void note_gradients(const Framework& framework, PyObject* array);
  void tell_autograd(const char* function) const;
  void warn_of_copy(const char* name, const char* reason);
  Object new_heads_first(const heedful_tensor& description) const;
  Object new_contiguous(const heedful_tensor& description) const;
  bool succeeded(heedful_status status);
  void cure_layout(Operand& operand, std::string_view complaint);
  void prepare_launch();
  void settle_launch() const;

  const heedful_tensor* leader_;
  const Framework* framework_ = nullptr;
  std::vector<Operand> operands_;
  std::vector<Object> requiring_grad_;
  Scratch workspace_;
  heedful_execution execution_ = versioned<heedful_execution>();
  std::string_view omitted_prefix_;
  Placeholders placeholders_;
  bool warned_ = false;
  bool interruptible_ = false;
};

inline std::span<const int64_t> shape_of(const heedful_tensor& tensor, int32_t dropped_axes = 0) {
  return {tensor.shape, static_cast<size_t>(tensor.rank > dropped_axes ? tensor.rank - dropped_axes : 0)};
}

}  // namespace heedful::python
