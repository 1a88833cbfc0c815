// The host's side of the decode kernel.
#pragma once

#include <optional>

#include "cuda/common/offers.hpp"
#include "cuda/decode/config.hpp"

namespace heedful::decode {

// kTarget is a family's compute capability. Each family and type has a source file, so that they compile in parallel.
template <int kTarget, core::DType kType>
std::span<const Instance> instances();

// Returns the neighbouring instances of the least dim that can run the call.
std::span<const Instance> narrowest(const core::Problem& problem, std::span<const Instance> instances, Kind wanted);

struct Fit {
  plan::KernelShape shape;
  int32_t stages;
  int32_t free_rows;  // An item can have so many with no fewer CTAs or stages.
};

// Chooses an instance's rows and stages, if shared memory holds any beside `other_bytes` for each CTA.
std::optional<Fit> fit(const core::Problem& problem, const gpu::Target& target, const Config& config,
                       size_t shared_budget, size_t other_bytes);

int32_t item_rows(const plan::Tiling& tiling);

// Adds those of `instances` that suit the call; `capability` is their family's. A CTA and those beside it may have
// `shared_budget` bytes of an SM.
void offer(const core::Problem& problem, const gpu::Target& target, std::span<const Instance> instances, int capability,
           size_t shared_budget, gpu::Offers& offers);

template <int kTarget>
void offer(const core::Problem& problem, const gpu::Target& target, size_t shared_budget, gpu::Offers& offers) {
  if constexpr (kTarget >= 80) {
    if (problem.v.dtype == core::DType::kBFloat16) {
      return offer(problem, target, instances<kTarget, core::DType::kBFloat16>(), kTarget, shared_budget, offers);
    }
  }
  offer(problem, target, instances<kTarget, core::DType::kFloat16>(), kTarget, shared_budget, offers);
}

}  // namespace heedful::decode
