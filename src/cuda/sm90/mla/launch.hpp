// The host's side of the MLA kernel.
#pragma once

#include "cuda/common/offers.hpp"

namespace heedful::sm90::mla {

void offer(const core::Problem& problem, const gpu::Target& target, gpu::Offers& offers);

}  // namespace heedful::sm90::mla
