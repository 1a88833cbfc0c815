// Reads a call's mask and bias once, so that kernels can skip the tiles that they hide and run others unmasked.
// Neither changes a bit of the result.
#pragma once

#include <span>
#include <vector>

#include "cpu/kernels.hpp"

namespace heedful::cpu {

// Points the sequences at their summaries, which last as long as the result.
std::vector<MaskSummary> scan_masks(const core::Problem& problem, std::span<Sequence> sequences, Interrupt interrupt);

}  // namespace heedful::cpu
