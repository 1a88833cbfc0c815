// The kernel that ends a call, and the only one that combines partials. It also fills the rows that have no query, and
// checks the index data.
#pragma once

#include "core/backend.hpp"
#include "plan/memory.hpp"
#include "plan/route.hpp"

namespace heedful::gpu {

// Launches nothing for a call that has none of that work. `plan` is empty for a uniform batch.
void combine(const core::Problem& problem, const plan::Machine& machine, const plan::Route& route,
             const plan::PlanMemory& plan, const plan::Partials& partials, const core::Execution& execution);

}  // namespace heedful::gpu
