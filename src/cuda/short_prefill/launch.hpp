// The host's side of the short prefill kernel.
#pragma once

#include <span>

#include "cuda/common/offers.hpp"
#include "cuda/short_prefill/config.hpp"

namespace heedful::short_prefill {

// kTarget is a family's compute capability. Each family has a source file.
template <int kTarget, core::DType kType>
std::span<const Instance> instances();

// Adds one of `instances` with items of several sizes, if the call's keys fit `shared_budget` bytes of an SM.
void offer(const core::Problem& problem, const gpu::Target& target, std::span<const Instance> instances,
           size_t shared_budget, gpu::Offers& offers);

template <int kTarget>
void offer(const core::Problem& problem, const gpu::Target& target, size_t shared_budget, gpu::Offers& offers) {
  offer(problem, target,
        problem.q.dtype == core::DType::kBFloat16 ? instances<kTarget, core::DType::kBFloat16>()
                                                  : instances<kTarget, core::DType::kFloat16>(),
        shared_budget, offers);
}

}  // namespace heedful::short_prefill
