// All the memory that one call touches. It must lie on one device, and what is written must overlap nothing else.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "api/tensor_argument.hpp"

namespace heedful::api {

// Which tensors a call touches; the others may have null data.
enum class Touches : uint8_t { kNothing, kLengths, kEverything };

// Declare everything that is written before anything that is read. Written tensors must outlive it.
class CallMemory {
 public:
  CallMemory(const TensorArgument& leader, Touches touches);

  heedful_device device() const { return device_; }

  // The workspace, or the plan that is being filled. It comes first.
  void write_buffer(const TensorArgument& bytes) { written_.at(written_count_++) = &bytes; }
  void write(const TensorArgument& tensor);
  // `replaced_by`, which is written, may be the very same view: the call then works in place.
  void read(const TensorArgument& tensor, const TensorArgument* replaced_by = nullptr) const;

  // A tensor that is only read.
  TensorArgument input(Name name, const heedful_tensor& tensor, std::initializer_list<core::DType> types) const;
  // An int32 input that a plan is made from.
  TensorArgument lengths(Name name, const heedful_tensor& tensor) const;

 private:
  void check_place(const TensorArgument& tensor, bool needs_data) const;
  void check_apart(const TensorArgument& tensor, const TensorArgument* replaced_by) const;

  static constexpr size_t kMaxWritten = 5;  // out, lse, two caches and a buffer

  Name leader_;
  heedful_device device_;
  Touches touches_;
  std::array<const TensorArgument*, kMaxWritten> written_{};
  size_t written_count_ = 0;
};

// Checks the workspace or a plan's data, which is `size` bytes long and must have `needed`.
void check_buffer(const char* name, const void* data, size_t size, size_t needed);
// Such a buffer's first 2 GiB, for checks of overlap.
heedful_tensor as_tensor(void* data, size_t size, heedful_device device);

}  // namespace heedful::api
