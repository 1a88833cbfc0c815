// What no GPU's kernels can take, and how much of a GPU a call may use.
#pragma once

#include "core/problem.hpp"
#include "cuda/devices.hpp"
#include "plan/cost_model.hpp"

namespace heedful::gpu {

// These two refuse by name.
void check_layout(const char* name, const core::HeadTensor& tensor);
void check_type(const char* name, const core::HeadTensor& tensor);
void check_support(const core::Problem& problem);

// Returns the SMs that remain after `sm_margin`, and refuses a margin that leaves none.
int32_t usable_sms(const core::Scheduling& scheduling, const Device& device);

// `has_pdl` says whether the family's code can use PDL.
plan::Machine machine_of(const core::Scheduling& scheduling, const Device& device, bool has_pdl);

// The shared memory of an SM, or with HEEDFUL_SHARED_KB that of a smaller card.
size_t shared_budget(const Device& device);

}  // namespace heedful::gpu
