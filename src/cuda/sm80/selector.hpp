// Finds the kernel instances that can run a call, and how many stages and CTAs of each fit an SM.
#pragma once

#include <optional>

#include "cuda/devices.hpp"
#include "cuda/sm80/config.hpp"

namespace heedful::sm80 {

// An instance, with the stages and CTAs that fit an SM's shared memory.
struct Fit {
  const Instance* instance;
  int32_t stages;
  int32_t ctas;  // per SM
  const Instance* plain_step = nullptr;

  Role role() const { return instance->config.role; }
  uint32_t shared_bytes() const {
    return instance->kernel.shared_bytes - ((instance->config.max_stages() - stages) * instance->config.tile_bytes());
  }
};

bool stores_in_chunks(const core::Problem& problem);

class Selector {
 public:
  Selector(const core::Problem& problem, std::span<const Instance> instances, int32_t device);

  // Returns the instances of the smallest dim that holds the call's channels, whatever its lengths and output.
  std::span<const Instance> narrowest(Role role) const;

  Fit fit(const Instance& instance) const;

  // Of the narrowest instances that can run the call, returns the first with the most CTAs per SM.
  std::optional<Fit> find(Role role, int32_t max_m_tiles) const;

 private:
  const core::Problem& problem_;
  std::span<const Instance> instances_;
  gpu::Device budget_;
};

}  // namespace heedful::sm80
