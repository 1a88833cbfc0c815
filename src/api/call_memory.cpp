#include "api/call_memory.hpp"

#include <algorithm>
#include <span>
#include <string>

#include "api/overlap.hpp"

namespace heedful::api {
namespace {

constexpr uintptr_t kBufferAlignment = 16;

std::string device_name(heedful_device device) {
  if (device.kind == HEEDFUL_DEVICE_CPU) return "the CPU";
  if (device.kind == HEEDFUL_DEVICE_CUDA) return core::concat("cuda:", device.index);
  return core::concat("a device of kind ", device.kind);
}

bool is_same_view(const TensorArgument& a, const TensorArgument& b) {
  bool same = a.data() == b.data() && a.dtype() == b.dtype() && a.shape() == b.shape();
  for (int axis = -a.rank(); axis < 0; ++axis) same = same && a.stride(axis) == b.stride(axis);
  return same;
}

}  // namespace

CallMemory::CallMemory(const TensorArgument& leader, Touches touches)
    : leader_(leader.name()), device_(leader.device()), touches_(touches) {
  if (device_.kind != HEEDFUL_DEVICE_CPU && device_.kind != HEEDFUL_DEVICE_CUDA) {
    leader.refuse(HEEDFUL_INVALID_ARGUMENT, "is on ", device_name(device_), "; expected the CPU or a CUDA device");
  }
}

void CallMemory::check_place(const TensorArgument& tensor, bool needs_data) const {
  const heedful_device device = tensor.device();
  if (device.kind != device_.kind || (device.kind != HEEDFUL_DEVICE_CPU && device.index != device_.index)) {
    tensor.refuse(HEEDFUL_INVALID_ARGUMENT, "is on ", device_name(device), ", but ", leader_, " is on ",
                  device_name(device_), "; all tensors of a call must be on one device");
  }
  if (needs_data && tensor.data() == nullptr && !tensor.empty()) {
    tensor.refuse(HEEDFUL_INVALID_ARGUMENT, "got NULL data with shape ", tensor.shape(),
                  "; only an empty tensor may have none");
  }
}

void CallMemory::check_apart(const TensorArgument& tensor, const TensorArgument* replaced_by) const {
  if (tensor.data() == nullptr) return;
  for (const TensorArgument* written : std::span(written_).first(written_count_)) {
    if (!may_overlap(*written, tensor) || (written == replaced_by && is_same_view(*written, tensor))) continue;
    written->refuse(HEEDFUL_INVALID_ARGUMENT, "is written, but overlaps ", tensor.name(), "; give it memory of its own",
                    written == replaced_by ? ", or exactly the same view" : "");
  }
}

void CallMemory::write(const TensorArgument& tensor) {
  read(tensor);
  if (tensor.data() == nullptr || touches_ == Touches::kLengths) return;
  if (may_overlap_itself(tensor)) {
    tensor.refuse(HEEDFUL_INVALID_ARGUMENT, "is written, but overlaps itself with shape ", tensor.shape(),
                  " and strides ", tensor.strides(), "; each element needs an address of its own");
  }
  written_.at(written_count_++) = &tensor;
}

void CallMemory::read(const TensorArgument& tensor, const TensorArgument* replaced_by) const {
  check_place(tensor, touches_ == Touches::kEverything);
  check_apart(tensor, replaced_by);
}

TensorArgument CallMemory::input(Name name, const heedful_tensor& tensor,
                                 std::initializer_list<core::DType> types) const {
  const TensorArgument argument(name, tensor);
  argument.require_type(types);
  read(argument);
  return argument;
}

TensorArgument CallMemory::lengths(Name name, const heedful_tensor& tensor) const {
  const TensorArgument argument = input(name, tensor, {core::DType::kInt32});
  if (touches_ == Touches::kLengths) check_place(argument, true);
  return argument;
}

void check_buffer(const char* name, const void* data, size_t size, size_t needed) {
  if (needed == 0) return;
  if (data == nullptr || size < needed) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, name, ": got ", data == nullptr ? 0 : size, " bytes; this call needs ",
               needed);
  }
  if (reinterpret_cast<uintptr_t>(data) % kBufferAlignment != 0) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, name, ": got the address ", data, "; it must be a multiple of ",
               kBufferAlignment);
  }
}

heedful_tensor as_tensor(void* data, size_t size, heedful_device device) {
  const auto bytes = static_cast<int64_t>(std::min<size_t>(size, core::kMaxTokens));
  return {.data = data, .device = device, .dtype = HEEDFUL_BOOL, .rank = 1, .shape = {bytes}, .strides = {1}};
}

}  // namespace heedful::api
