// Where very many queries read an E4M3 V, one launch converts it to FP16 in the workspace, so that no prefill CTA has
// to.
#pragma once

#include "core/backend.hpp"

namespace heedful::sm90::prefill {

// Returns 0 for a call that would not gain. A call with fewer or shorter sequences never needs more.
size_t value_copy_bytes(const core::Problem& problem);

// Returns the FP16 tensor that takes V's place, and is indexed like V.
core::HeadTensor copy_values(const core::Problem& problem, void* memory, const core::Execution& execution);

}  // namespace heedful::sm90::prefill
