// One tensor of a call: checks of its type, shape and layout, and its conversion to the views of core/tensor.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>

#include "core/error.hpp"
#include "core/tensor.hpp"

namespace heedful::api {

// An argument's name, such as `q` or `outs[2]`. It becomes text only in an error.
struct Name {
  Name(const char* argument, int64_t element = -1) : text(argument), index(element) {}

  const char* text;
  int64_t index;
};

// A shape, or strides.
class Axes {
 public:
  Axes(const int64_t* values, int rank) : rank_(rank) {
    for (int axis = 0; axis < HEEDFUL_MAX_RANK; ++axis) values_[axis] = axis < rank ? values[axis] : 0;
  }
  Axes(std::initializer_list<int64_t> values) : Axes(values.begin(), static_cast<int>(values.size())) {}

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return values_[axis]; }
  bool operator==(const Axes&) const = default;

  Axes less_last(int count) const { return {values_.data(), rank_ - count}; }
  Axes with_last(int64_t value) const {
    Axes changed = *this;
    changed.values_[rank_ - 1] = value;
    return changed;
  }

 private:
  std::array<int64_t, HEEDFUL_MAX_RANK> values_;
  int rank_;
};

std::ostream& operator<<(std::ostream& text, const Name& name);
std::ostream& operator<<(std::ostream& text, const Axes& axes);

inline constexpr std::initializer_list<core::DType> kWideFloats = {core::DType::kFloat32, core::DType::kFloat16,
                                                                   core::DType::kBFloat16};
inline constexpr std::initializer_list<core::DType> kFloats = {
    core::DType::kFloat32, core::DType::kFloat16, core::DType::kBFloat16, core::DType::kE4M3, core::DType::kE5M2};

// Anything that is set counts, so that a tensor which lacks only its dtype is refused and not ignored.
inline bool is_given(const heedful_tensor& tensor) {
  return tensor.dtype != 0 || tensor.data != nullptr || tensor.rank != 0;
}

// MLA's caches and new tokens have no head axis: one vector serves every head.
enum class HeadAxis : uint8_t { kPresent, kAbsent };

// Valid for as long as the heedful_tensor is. Axes count from the end: -1 is the last, and as in broadcasting, an axis
// that the tensor lacks has size 1.
class TensorArgument {
 public:
  // Checks what holds of every tensor: that it is there, its type and rank are known, and its addresses fit.
  TensorArgument(Name name, const heedful_tensor& tensor, HeadAxis head_axis = HeadAxis::kPresent);

  Name name() const { return name_; }
  void* data() const { return tensor_->data; }
  heedful_device device() const { return tensor_->device; }
  core::DType dtype() const { return static_cast<core::DType>(tensor_->dtype); }
  int rank() const { return tensor_->rank; }
  bool empty() const { return empty_; }
  Axes shape() const { return {tensor_->shape, rank()}; }
  Axes strides() const { return {tensor_->strides, rank()}; }
  int32_t size(int axis) const { return rank() + axis < 0 ? 1 : static_cast<int32_t>(tensor_->shape[rank() + axis]); }
  // 0 where it never matters, so that such an axis broadcasts and passes any test of alignment.
  int64_t stride(int axis) const { return empty_ || size(axis) == 1 ? 0 : tensor_->strides[rank() + axis]; }

  // Of [outer, token, head, channel], which may lack `outer` (it is then varlen) or its head axis.
  int32_t outers() const { return size(token_axis() - 1); }
  int32_t tokens() const { return size(token_axis()); }
  int32_t heads() const { return has_heads_ ? size(-2) : 1; }
  bool is_varlen() const { return rank() == -token_axis(); }
  bool is_batched() const { return rank() == 1 - token_axis(); }
  Axes token_shape() const { return shape().less_last(-token_axis() - 1); }
  // The axes that follow the token's, for messages.
  const char* inner_axes() const { return has_heads_ ? "heads, dim" : "dim"; }

  // The addresses of its lowest and highest bytes.
  uintptr_t first_byte() const { return first_byte_; }
  uintptr_t last_byte() const { return last_byte_; }

  template <class... Parts>
  [[noreturn]] void refuse(heedful_status status, const Parts&... parts) const {
    core::fail(status, name_, ": ", parts...);
  }
  template <class... Parts>
  [[noreturn]] void refuse_shape(const Parts&... expected) const {
    refuse(HEEDFUL_INVALID_ARGUMENT, "got shape ", shape(), "; expected ", expected...);
  }
  template <class... Parts>
  [[noreturn]] void refuse_type(const Parts&... expected) const {
    refuse(HEEDFUL_INVALID_TYPE, "got ", core::name_of(dtype()), "; expected ", expected...);
  }

  void require_type(std::initializer_list<core::DType> allowed) const {
    if (std::ranges::find(allowed, dtype()) == allowed.end()) refuse_unlisted_type(allowed);
  }
  void require_type_of(const TensorArgument& other) const {
    if (dtype() != other.dtype()) refuse_type(core::name_of(other.dtype()), ", the type of ", other.name_);
  }
  void require_rank(int expected, const char* meaning) const {
    if (rank() != expected) refuse_shape(meaning);
  }
  template <class... Parts>
  void require_shape(const Axes& expected, const Parts&... meaning) const {
    if (shape() != expected) refuse_shape(expected, ": ", meaning...);
  }
  // By NumPy's rule.
  void require_broadcast(const Axes& target, const char* meaning) const;

  // The channels must be adjacent.
  core::HeadTensor head_tensor() const;
  // From [outer, token, head], or varlen.
  core::HeadTensor lse_tensor() const { return tokens_at(-2); }
  core::ScoreTensor score_tensor() const {
    return {contents(), stride(-4), stride(-3), stride(-2), stride(-1), dtype()};
  }
  core::FloatMatrix float_matrix() const { return {contents(), stride(-2), stride(-1), dtype()}; }
  core::IndexMatrix index_matrix() const {
    return {contents(), stride(-2), stride(-1), dtype() == core::DType::kInt64};
  }
  template <class T>
  core::Vector<T> vector() const {
    return {static_cast<const T*>(contents()), stride(-1)};
  }
  template <class T>
  core::Matrix<T> matrix() const {
    return {static_cast<const T*>(contents()), stride(-2), stride(-1)};
  }

 private:
  int token_axis() const { return has_heads_ ? -3 : -2; }
  void check_description() const;
  void measure();
  // Never null, since a view with no data counts as absent.
  const void* contents() const;
  core::HeadTensor tokens_at(int axis) const;
  [[noreturn]] void refuse_unlisted_type(std::initializer_list<core::DType> allowed) const;

  Name name_;
  const heedful_tensor* tensor_;
  uintptr_t first_byte_ = 0;
  uintptr_t last_byte_ = 0;
  bool has_heads_;
  bool empty_ = false;
};

}  // namespace heedful::api
