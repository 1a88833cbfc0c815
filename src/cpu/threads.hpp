// Runs tasks on OpenMP's threads, which a framework in the same process then shares rather than competes with.
#pragma once

#include <cstdint>
#include <functional>

#include "core/tensor.hpp"

namespace heedful::cpu {

// Costs are in multiply-adds of a kernel's main loop. Moving an element between rows takes about as long as this many.
inline constexpr double kElementCost = 16;

// How many threads work of this cost is run on: all, or one. OpenMP ends and restarts threads when teams vary in size.
int32_t threads_for(double cost);

// Calls run(0) to run(count - 1), starting them in that order. An exception stops the rest, and is thrown from here.
void run_tasks(int64_t count, int32_t threads, const std::function<void(int64_t)>& run);

// Calls run(outer, token) for every token of the tensor.
void run_tokens(const core::HeadTensor& tensor, double token_cost, const std::function<void(int32_t, int32_t)>& run);

}  // namespace heedful::cpu
