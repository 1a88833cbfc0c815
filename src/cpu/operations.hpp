// The back end's operations, on one instruction set's kernels. Each checks all its index data before it writes.
#pragma once

#include <span>

#include "core/packed.hpp"
#include "cpu/index_data.hpp"
#include "cpu/kernels.hpp"

namespace heedful::cpu {

void attend(const Kernels& kernels, const core::Problem& problem, Interrupt interrupt);

// By lengths, and by the problem's slots.
void append_to_sequences(const Kernels& kernels, const core::AppendProblem& problem, Sequences sequences);
void append_to_slots(const Kernels& kernels, const core::AppendProblem& problem);

void pack(const Kernels& kernels, std::span<const core::PackProblem> problems);
void attend_packed(const Kernels& kernels, core::Problem problem, const core::PackedOperands& operands,
                   Interrupt interrupt);

void apply_rotary(const Kernels& kernels, const core::RotaryProblem& problem);

void merge_states(const Kernels& kernels, const core::MergeProblem& problem);

}  // namespace heedful::cpu
