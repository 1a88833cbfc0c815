// The host's side of the prefill kernel.
#pragma once

#include "cuda/common/offers.hpp"

namespace heedful::sm90::prefill {

// The room for a copy of V, if a kernel may read one.
size_t scratch_bytes(const core::Problem& problem);

// Adds the instances that suit the call, if any.
void offer(const core::Problem& problem, const gpu::Target& target, gpu::Offers& offers);

}  // namespace heedful::sm90::prefill
