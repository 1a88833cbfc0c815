// Makes a plan on the device.
#pragma once

#include "core/backend.hpp"
#include "plan/prefill_plan.hpp"

namespace heedful::gpu {

// Either destination may be null.
struct PlanRequest {
  plan::PlannedSequence* sequences = nullptr;  // batch + 1 entries in batch order, for the decode kernel
  plan::PrefillPlan* prefill = nullptr;
  plan::PrefillTiling tiling;
  plan::DecodedLengths decoded;
  int32_t clusters = 0;
  bool splits_keys = false;
};

void make_plan(const core::Problem& problem, const PlanRequest& request, const core::Execution& execution);

}  // namespace heedful::gpu
