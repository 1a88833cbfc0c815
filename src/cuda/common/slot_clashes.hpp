// Every GPU plan for an append starts with its slot clashes: the sequences with a new token that shares its cache slot
// with another. Finding them takes a hash table of all new tokens, which is worth making once per step, not per layer.
#pragma once

#include <cstddef>

#include "core/backend.hpp"

namespace heedful::gpu {

// Returns 0 without an append.
size_t slot_clashes_bytes(const core::Problem& problem);

// Writes a core::SlotClash for each sequence at the start of `memory`.
void find_slot_clashes(const core::Problem& problem, void* memory, const core::Execution& execution);

}  // namespace heedful::gpu
