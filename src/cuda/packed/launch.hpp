// The host's side of packing, and of attention with FP16 sums. Every GPU family has these kernels.
#pragma once

#include <span>
#include <string_view>

#include "core/backend.hpp"
#include "cuda/packed/config.hpp"

namespace heedful::packed {

// These serve accumulate="fp16", which packs into the workspace.
struct Route {
  std::string_view kernel;
  size_t workspace_bytes;
};

Route route(const core::Problem& problem);
// `plan` may be null.
void pack_and_attend(const core::Problem& problem, const plan::PlannedSequence* plan, const core::Execution& execution);

void pack(std::span<const core::PackProblem> problems, const core::Execution& execution);
// Packs whatever of the call's own q, k and v some query can reach, with RoPE where the call asks for it.
void pack_call(const core::Problem& problem, const core::PackedOperands& operands, const core::Execution& execution);

// Returns a launch with no CTAs if there is nothing to do.
Launch prepare(const core::Problem& problem, const core::PackedOperands& operands, const core::Execution& execution);
std::string_view kernel_name(size_t config);
void run(const Launch& launch, const core::Execution& execution);
void attend(const core::Problem& problem, const core::PackedOperands& operands, const core::Execution& execution);

}  // namespace heedful::packed
