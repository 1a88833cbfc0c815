// Options that several operations share.
#pragma once

#include <cstdint>
#include <span>

#include "binding/call.hpp"
#include "binding/operations.hpp"

namespace heedful::python {

// The sequences in a batched or packed tensor.
int64_t batch_of(const heedful_tensor& tokens, const heedful_tensor& offsets);

void read_cache_rows(Call& call, PyObject* rows, int64_t batch, bool appends, heedful_tensor& slot);
heedful_masking& read_masking(Call& call, const ScoreArguments& in, heedful_masking& slot);
heedful_scoring& read_scoring(Call& call, const ScoreArguments& in, heedful_scoring& slot);

heedful_dtype to_dtype(Argument argument);
heedful_dtype default_output_type(heedful_dtype queries);

// `queries` and `keys` are the shapes of the tokens that the positions belong to.
heedful_rotary& read_rotary(Call& call, PyObject* rotary, std::span<const int64_t> queries,
                            std::span<const int64_t> keys, heedful_rotary& slot);

struct OutputOptions {
  PyObject* out;
  PyObject* out_dtype;
  PyObject* lse;
  PyObject* return_lse;
};

// An output and its LSE, each the caller's or new.
class Outputs {
 public:
  Outputs() = default;
  Outputs(Call& call, const OutputOptions& options, heedful_dtype default_dtype, std::span<const int64_t> shape,
          heedful_tensor& out, heedful_tensor& lse);

  // The output, or it and the LSE.
  Object result(const Call& call) const;

 private:
  const heedful_tensor* out_ = nullptr;
  const heedful_tensor* returned_lse_ = nullptr;  // null unless it is returned
};

}  // namespace heedful::python
