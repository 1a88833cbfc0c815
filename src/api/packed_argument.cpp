#include "api/packed_argument.hpp"

namespace heedful::api {
namespace {

constexpr uintptr_t kDataAlignment = 16;

void require_contiguous(const TensorArgument& tensor) {
  int64_t stride = 1;
  for (int axis = -1; axis >= -tensor.rank() && !tensor.empty(); stride *= tensor.size(axis--)) {
    if (tensor.size(axis) == 1 || tensor.stride(axis) == stride) continue;
    tensor.refuse(HEEDFUL_INVALID_LAYOUT, "got strides ", tensor.strides(), " for shape ", tensor.shape(),
                  "; a packed tensor must be contiguous");
  }
}

}  // namespace

PackedArgument::PackedArgument(const PackedNames& names, const heedful_packed& packed)
    : name_(names.whole), data_(names.data, packed.data), exponents_(names.exponents, packed.exponents) {
  data_.require_type({core::DType::kFloat16});
  if (data_.rank() != 4 || data_.size(-1) != core::packed_width(width()) * core::kBlockTokens) {
    data_.refuse_shape("[batch, heads, blocks, ", core::kBlockTokens, " * width], for a width of ",
                       core::packed_width(1), " or ", core::kMaxPackedDim);
  }
  exponents_.require_type({core::DType::kInt32});
  exponents_.require_shape(data_.shape().less_last(1), "one for each block");
  require_contiguous(data_);
  require_contiguous(exponents_);
  if (reinterpret_cast<uintptr_t>(data_.data()) % kDataAlignment != 0) {
    data_.refuse(HEEDFUL_INVALID_LAYOUT, "got the address ", data_.data(), "; it must be a multiple of ",
                 kDataAlignment);
  }
  if (capacity() > core::kMaxTokens ||
      (!data_.empty() && int64_t{data_.size(-4)} * data_.size(-3) > core::kMaxTokens / data_.size(-2))) {
    data_.refuse_shape("fewer than 2^31 tokens in a sequence, and fewer than 2^31 blocks in all");
  }
  if (packed.length < 0 || packed.length > capacity()) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, name_, ": got a length of ", packed.length, "; it has room for 0 to ",
               capacity());
  }
  if (packed.dim < 1 || packed.dim > width()) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, name_, ": got a dim of ", packed.dim, "; expected 1 to its width, ", width());
  }
  length_ = static_cast<int32_t>(packed.length);
  dim_ = static_cast<int32_t>(packed.dim);
}

void PackedArgument::require_width_of(const PackedArgument& other) const {
  if (width() == other.width()) return;
  core::fail(HEEDFUL_INVALID_ARGUMENT, name_, ": got a width of ", width(), ", but ", other.name_, " has ",
             other.width(), "; pack both to the wider, which pack_q takes from dim_v in Python");
}

core::PackedTensor PackedArgument::tensor() const {
  return {static_cast<uint16_t*>(data_.data()), static_cast<int32_t*>(exponents_.data()), data_.size(-3),
          data_.size(-2), width()};
}

heedful_tensor PackedArgument::stand_in(heedful_dtype dtype) const {
  return {.data = data_.data(),
          .device = data_.device(),
          .dtype = dtype,
          .rank = 4,
          .shape = {data_.size(-4), length_, data_.size(-3), dim_},
          .strides = {0, 0, 0, 1}};
}

}  // namespace heedful::api
