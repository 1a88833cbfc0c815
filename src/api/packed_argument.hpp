// One packed tensor of a call.
#pragma once

#include "api/call_memory.hpp"
#include "core/packed.hpp"

namespace heedful::api {

struct PackedNames {
  const char* whole;
  const char* data;
  const char* exponents;
};

// Valid for as long as the heedful_packed is.
class PackedArgument {
 public:
  // Checks all that holds whatever the call.
  PackedArgument(const PackedNames& names, const heedful_packed& packed);

  const TensorArgument& data() const { return data_; }
  const TensorArgument& exponents() const { return exponents_; }
  int32_t length() const { return length_; }
  int32_t dim() const { return dim_; }
  int32_t width() const { return data_.size(-1) / core::kBlockTokens; }
  int64_t capacity() const { return int64_t{data_.size(-2)} * core::kBlockTokens; }

  void require_width_of(const PackedArgument& other) const;

  core::PackedTensor tensor() const;
  // The shape of what it holds, as [batch, len, heads, dim] of `dtype`, for the readers of ordinary calls.
  heedful_tensor stand_in(heedful_dtype dtype) const;

 private:
  const char* name_;
  TensorArgument data_;
  TensorArgument exponents_;
  int32_t length_ = 0;
  int32_t dim_ = 0;
};

}  // namespace heedful::api
