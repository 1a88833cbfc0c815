// Checks index data before anything is written. Each function throws HEEDFUL_BAD_INDEX_DATA at the first fault.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/kernels.hpp"

namespace heedful::cpu {

using Sequences = std::span<const Sequence>;

void reject(const core::Fault& fault);

std::vector<Sequence> resolve_sequences(const core::Batching& batching);

// The pages, rotary positions, squares and split counts that attention will read, and the plan if there is one. Key
// lists and the pages that they reach are left to ListedKeys.
void check_reads(const core::Problem& problem, Sequences sequences);

// Each new token needs a slot that exists, and that no other token of the call takes.
void check_appended_slots(const core::Batching& batching, Sequences sequences);

// A CPU call divides its work afresh, which costs little, so a plan only records how many keys sharing saves, and the
// lengths that it was made for.
size_t plan_bytes(const core::Batching& batching);
void write_plan(Sequences sequences, int64_t shared_keys, void* plan);

}  // namespace heedful::cpu
