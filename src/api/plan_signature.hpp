// What a plan was made for, so that a call with other options refuses it. Whatever may differ between the layers that
// share a plan is left out: addresses, strides, pages, scales and the rest of the scoring.
#pragma once

#include "api/dispatch.hpp"
#include "core/backend.hpp"

namespace heedful::api {

void check_plan_struct(const heedful_plan& plan);

void sign_plan(heedful_plan& plan, const core::Problem& problem, const Target& target,
               const core::KernelChoice& choice);

int64_t planned_shape(const heedful_plan& plan);

// Throws, naming the first option that differs.
void check_plan_signature(const heedful_plan& plan, const core::Problem& problem, const Target& target);

}  // namespace heedful::api
