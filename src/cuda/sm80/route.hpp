// Which instances serve a call, which sequences each takes, and how they divide the workspace.
#pragma once

#include <optional>

#include "cuda/sm80/config.hpp"
#include "plan/decode_cut.hpp"

namespace heedful::sm80 {

// An instance, as it fits a card's shared memory.
struct Fit {
  const Instance* instance;
  int32_t stages;
  int32_t blocks;  // on a multiprocessor
  const Instance* plain_step = nullptr;

  uint32_t shared_bytes() const {
    return instance->kernel.shared_bytes - ((instance->config.most_stages() - stages) * instance->config.tile_bytes());
  }
};

struct Choice : Fit {
  plan::DecodeLayout layout;
  plan::BlockOrder order;
};

struct Route {
  std::optional<Choice> prefill;
  std::optional<Choice> decode;
  size_t parts_offset = 0;  // in the workspace, after any copy of the keys
  size_t workspace_bytes = 0;
};

bool stores_in_chunks(const core::Problem& problem);

// `instances` are those of the queries' type.
Route route(const core::Problem& problem, std::span<const Instance> instances, int32_t device);

}  // namespace heedful::sm80
