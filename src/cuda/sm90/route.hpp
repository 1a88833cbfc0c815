// Which kernels serve a call, which sequences each takes, and how they divide the workspace and the plan.
#pragma once

#include <optional>

#include "cuda/sm90/decode/launch.hpp"
#include "cuda/sm90/mla/launch.hpp"
#include "cuda/sm90/prefill/launch.hpp"
#include "cuda/sm90/slim_mla/launch.hpp"

namespace heedful::sm90 {

// Byte offsets. In the workspace they count from its first whole line.
struct Regions {
  size_t key_copy = 0;  // in the workspace, after the prefill kernel's counter
  size_t value_copy = 0;
  size_t own_plan = 0;  // made by a call that is given none
  size_t prefill_partials = 0;
  size_t partials = 0;  // of the other kernels
  size_t workspace_end = 0;
  size_t planned_sequences = 0;  // in the caller's plan, after its PrefillPlan
  size_t plan_end = 0;
};

struct Route {
  int32_t sms = 0;
  std::optional<prefill::Choice> prefill;
  std::optional<decode::Choice> decode;
  std::optional<mla::Choice> mla;  // these two are never with another
  std::optional<slim_mla::Choice> slim_mla;
  Regions regions;

  bool copies_values() const { return prefill && prefill->instance->config.inputs == prefill::Inputs::kE4M3Keys; }
  plan::DecodedLengths decoded() const { return decode ? decode->layout.schedule.decoded : plan::DecodedLengths{}; }
};

// Refuses, by name, what Hopper's kernels cannot take.
Route route(const core::Problem& problem, int32_t device);

}  // namespace heedful::sm90
