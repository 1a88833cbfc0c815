// Which instances can run a call, and how they fit the card.
#pragma once

#include <optional>

#include "cuda/devices.hpp"
#include "cuda/sm80/config.hpp"

namespace heedful::sm80 {

// An instance, as it fits a card's shared memory.
struct Fit {
  const Instance* instance;
  int32_t stages;
  int32_t ctas;  // on an SM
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

  // Those of the least dim that holds the call's channels, whatever its lengths and output.
  std::span<const Instance> narrowest(Role role) const;

  Fit fit(const Instance& instance) const;

  // Among the narrowest that can run the call, the first of those that fit an SM most often.
  std::optional<Fit> find(Role role, int32_t max_m_tiles) const;

 private:
  const core::Problem& problem_;
  std::span<const Instance> instances_;
  gpu::Device budget_;
};

}  // namespace heedful::sm80
