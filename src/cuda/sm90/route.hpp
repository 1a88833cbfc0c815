// Which Hopper kernels serve a call, which sequences each takes, and how they divide the workspace and the plan.
#pragma once

#include <optional>

#include "cuda/sm90/decode/launch.hpp"
#include "cuda/sm90/mla/launch.hpp"
#include "cuda/sm90/prefill/launch.hpp"
#include "cuda/sm90/slim_mla/launch.hpp"

namespace heedful::sm90 {

// Byte offsets into the workspace, from its first aligned cache line, and into the caller's plan.
struct Regions {
  size_t key_copy = 0;  // in the workspace, after the prefill kernel's counter
  size_t value_copy = 0;
  size_t own_plan = 0;  // the plan that a call makes when it is given none
  size_t prefill_partials = 0;
  size_t partials = 0;  // the decode and MLA kernels' partials
  size_t workspace_end = 0;
  size_t planned_sequences = 0;  // in the caller's plan, after its PrefillPlan
  size_t plan_end = 0;
};

struct Route {
  int32_t sms = 0;
  std::optional<prefill::Choice> prefill;
  std::optional<decode::Choice> decode;
  std::optional<mla::Choice> mla;  // either MLA kernel runs alone
  std::optional<slim_mla::Choice> slim_mla;
  Regions regions;

  bool copies_values() const { return prefill && prefill->instance->config.inputs == prefill::Inputs::kE4M3Keys; }
  plan::DecodedLengths decoded() const { return decode ? decode->layout.schedule.decoded : plan::DecodedLengths{}; }
};

// Refuses a call that Hopper's kernels cannot take, and names the cause.
Route route(const core::Problem& problem, int32_t device);

}  // namespace heedful::sm90
