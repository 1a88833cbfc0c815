// Routes a call: which instances serve it, which sequences each takes, and how they divide the workspace.
#pragma once

#include <optional>

#include "cuda/sm80/selector.hpp"
#include "plan/decode_schedule.hpp"

namespace heedful::sm80 {

struct Choice : Fit {
  plan::DecodeLayout layout;
  plan::BlockOrder order;

  void describe(std::string& name) const {
    if (role() == Role::kPrefill && layout.partials.count != 0) name += " split-KV";
    if (lists_partials(role()) && layout.partials.count != 0) name += " + combine";
  }
};

struct Route {
  std::optional<Choice> prompts;  // the sequences with many queries
  std::optional<Choice> steps;    // all others: the decode steps
  size_t partials_offset = 0;     // in the workspace, after any rotated copy of the keys
  size_t workspace_bytes = 0;
};

// `instances` are those of the queries' type.
Route route(const core::Problem& problem, std::span<const Instance> instances, int32_t device);

}  // namespace heedful::sm80
