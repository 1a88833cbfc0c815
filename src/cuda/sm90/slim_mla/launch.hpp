// The host's side of the slim MLA kernel.
#pragma once

#include "cuda/common/offers.hpp"

namespace heedful::sm90::slim_mla {

// Adds the kernel if it suits the call.
void offer(const core::Problem& problem, const gpu::Target& target, gpu::Offers& offers);

}  // namespace heedful::sm90::slim_mla
