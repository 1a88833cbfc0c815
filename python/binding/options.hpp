// Readers of the arguments that several operations share, and that fill more than a field.
#pragma once

#include <cstdint>
#include <span>

#include "binding/call.hpp"

namespace heedful::python {

// Only a cache of records `may_be_bytes`.
heedful_dtype to_dtype(Argument argument, bool may_be_bytes = false);
heedful_dtype default_output_type(heedful_dtype queries);

// `queries` and `keys` are the shapes of the tokens that the positions belong to.
heedful_rotary& read_rotary(Call& call, Argument rotary, std::span<const int64_t> queries,
                            std::span<const int64_t> keys, heedful_rotary& slot);

// An output and its LSE, each the caller's or new.
class Outputs {
 public:
  Outputs() = default;
  Outputs(Call& call, const auto& in, heedful_dtype default_dtype, std::span<const int64_t> shape, heedful_tensor& out,
          heedful_tensor& lse)
      : out_(&out), returned_lse_(to_flag(in["return_lse"]) ? &lse : nullptr) {
    const bool typed = given(in["out_dtype"]);
    const heedful_dtype dtype = typed ? to_dtype(in["out_dtype"]) : default_dtype;
    call.add_output(in["out"], dtype, shape, out);
    if (typed && out.dtype != dtype) {
      raise(PyExc_TypeError, "out_dtype: got ", name_of(dtype), ", but out is ", name_of(out.dtype),
            "; give one of them, or make them agree");
    }
    if (returned_lse_ != nullptr || given(in["lse"])) {
      call.add_output(in["lse"], HEEDFUL_FLOAT32, shape.first(shape.empty() ? 0 : shape.size() - 1), lse);
    }
  }

  // Returns the output, or (output, LSE).
  Object result(const Call& call) const;

 private:
  const heedful_tensor* out_ = nullptr;
  const heedful_tensor* returned_lse_ = nullptr;  // null unless it is returned
};

}  // namespace heedful::python
