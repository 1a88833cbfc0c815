// Whether strided tensors share memory. Their address ranges cannot tell: K and V often interleave in one buffer.
#pragma once

#include "api/tensor_argument.hpp"

namespace heedful::api {

// False only if no two elements have the same address. Exact for any slice or transpose of a contiguous array.
bool may_overlap_itself(const TensorArgument& tensor);

// False only if they have no byte in common. Exact unless the search is too long, which needs contrived strides.
bool may_overlap(const TensorArgument& a, const TensorArgument& b);

}  // namespace heedful::api
