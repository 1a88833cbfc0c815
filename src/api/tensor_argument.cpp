#include "api/tensor_argument.hpp"

#include <ostream>
#include <string>

namespace heedful::api {
namespace {

// More than any machine addresses, and small enough that sums of offsets cannot overflow.
constexpr int64_t kLargestReach = int64_t{1} << 57;

}  // namespace

std::ostream& operator<<(std::ostream& text, const Name& name) {
  text << name.text;
  return name.index < 0 ? text : text << '[' << name.index << ']';
}

std::ostream& operator<<(std::ostream& text, const Axes& axes) {
  text << '[';
  for (int axis = 0; axis < axes.rank(); ++axis) text << (axis == 0 ? "" : ", ") << axes[axis];
  return text << ']';
}

TensorArgument::TensorArgument(Name name, const heedful_tensor& tensor, HeadAxis head_axis)
    : name_(name), tensor_(&tensor), has_heads_(head_axis == HeadAxis::kPresent) {
  check_description();
  for (int axis = 0; axis < rank(); ++axis) {
    if (tensor.shape[axis] < 0 || tensor.shape[axis] > core::kMaxTokens) {
      refuse_shape("axes of 0 to ", core::kMaxTokens, " (2^31 - 1), the limit");
    }
    empty_ |= tensor.shape[axis] == 0;
  }
  if (!empty_) measure();
}

void TensorArgument::check_description() const {
  if (!is_given(*tensor_)) refuse(HEEDFUL_INVALID_ARGUMENT, "is absent; this call needs it");
  if (tensor_->dtype < HEEDFUL_FLOAT32 || tensor_->dtype > HEEDFUL_UINT8) {
    refuse(HEEDFUL_INVALID_TYPE, "got dtype ", tensor_->dtype, "; expected one of the heedful_dtype constants");
  }
  if (rank() < 0 || rank() > HEEDFUL_MAX_RANK) {
    refuse(HEEDFUL_INVALID_ARGUMENT, "got rank ", rank(), "; expected 0 to ", HEEDFUL_MAX_RANK);
  }
}

void TensorArgument::measure() {
  const int64_t element = core::any_element_bytes(dtype());
  const auto address = reinterpret_cast<uintptr_t>(data());
  if ((address & (element - 1)) != 0) {
    refuse(HEEDFUL_INVALID_LAYOUT, "got the address ", data(), "; ", core::name_of(dtype()), " needs a multiple of ",
           element);
  }
  int64_t below = 0;
  int64_t above = 0;
  for (int axis = 0; axis < rank(); ++axis) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(tensor_->strides[axis], (tensor_->shape[axis] - 1) * element, &reach) ||
        reach > kLargestReach || reach < -kLargestReach) {
      refuse(HEEDFUL_INVALID_ARGUMENT, "got shape ", shape(), " with strides ", strides(),
             ", which reach beyond any memory; strides count elements");
    }
    below += std::min<int64_t>(reach, 0);
    above += std::max<int64_t>(reach, 0);
  }
  first_byte_ = address + below;
  last_byte_ = address + above + element - 1;
}

void TensorArgument::refuse_unlisted_type(std::initializer_list<core::DType> allowed) const {
  std::string names;
  for (const core::DType& type : allowed) {
    if (!names.empty()) names += &type + 1 == allowed.end() ? " or " : ", ";
    names += core::name_of(type);
  }
  refuse_type(names);
}

void TensorArgument::require_broadcast(const Axes& target, const char* meaning) const {
  bool fits = rank() <= target.rank();
  for (int axis = -target.rank(); axis < 0; ++axis) {
    fits &= size(axis) == 1 || size(axis) == target[target.rank() + axis];
  }
  if (!fits) refuse_shape("one that broadcasts to ", target, ": ", meaning);
}

const void* TensorArgument::contents() const {
  alignas(16) static constexpr char kNeverRead = 0;
  return empty_ || data() == nullptr ? &kNeverRead : data();
}

core::HeadTensor TensorArgument::tokens_at(int axis) const {
  return {.data = empty_ ? nullptr : data(),
          .outer_stride = stride(axis - 1),
          .token_stride = stride(axis),
          .head_stride = has_heads_ ? stride(axis + 1) : 0,
          .outers = size(axis - 1),
          .tokens = size(axis),
          .dtype = dtype()};
}

core::HeadTensor TensorArgument::head_tensor() const {
  if (!empty_ && size(-1) > 1 && stride(-1) != 1) {
    refuse(HEEDFUL_INVALID_LAYOUT, "got strides ", strides(), "; the last axis needs stride 1");
  }
  return tokens_at(token_axis());
}

}  // namespace heedful::api
