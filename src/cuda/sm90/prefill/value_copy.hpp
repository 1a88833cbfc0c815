// Where very many queries read an E4M3 V, it is widened once, into the workspace, and not by every block that reads it.
#pragma once

#include "core/backend.hpp"

namespace heedful::sm90::prefill {

// 0 for a call that would not gain. A call with fewer or shorter sequences never needs more.
size_t value_copy_bytes(const core::Problem& problem);

// Returns what takes V's place. It is FP16, and indexed alike.
core::HeadTensor copy_values(const core::Problem& problem, void* memory, const core::Execution& execution);

}  // namespace heedful::sm90::prefill
