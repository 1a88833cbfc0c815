// Which instances serve a call, which sequences each takes, and how they divide the workspace.
#pragma once

#include <optional>

#include "cuda/sm80/config.hpp"
#include "plan/decode_cut.hpp"

namespace heedful::sm80 {

struct Choice {
  const Instance* instance;
  plan::DecodeLayout layout;
};

struct Route {
  std::optional<Choice> prefill;
  std::optional<Choice> decode;
  size_t parts_offset = 0;  // in the workspace, after any copy of the keys
  size_t workspace_bytes = 0;
};

bool stores_in_chunks(const core::Problem& problem);

Route route(const core::Problem& problem, int32_t device);

}  // namespace heedful::sm80
