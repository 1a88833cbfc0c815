// The operations around attention, which are the same on every GPU.
#pragma once

#include "core/backend.hpp"

namespace heedful::plan {
struct PlanRequest;
}

namespace heedful::gpu {

// These two return whether there was anything to launch.
bool append_kv(const core::AppendProblem& problem, const core::Execution& execution);
bool append_records(const core::AppendProblem& problem, const core::Execution& execution);
void apply_rotary(const core::RotaryProblem& problem, const core::Execution& execution);
void merge_states(const core::MergeProblem& problem, const core::Execution& execution);

void make_plan(const core::Problem& problem, const plan::PlanRequest& request, const core::Execution& execution);

// Fills `copy` (plan/key_copy.hpp) with the keys that some query can see, after RoPE.
void copy_rotated_keys(const core::Problem& problem, const core::HeadTensor& copy, const core::Execution& execution);

}  // namespace heedful::gpu
