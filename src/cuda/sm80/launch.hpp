// The host's side of the mma.sync prefill kernel.
#pragma once

#include "cuda/common/offers.hpp"
#include "cuda/sm80/config.hpp"

namespace heedful::sm80 {

// Adds those of `instances` that suit the call. A CTA and those beside it may have `shared_budget` bytes of an SM.
void offer_prefill(const core::Problem& problem, const gpu::Target& target, std::span<const Instance> instances,
                   size_t shared_budget, gpu::Offers& offers);

}  // namespace heedful::sm80
