// The start of every GPU plan for an append: which sequences have a new token that shares its slot with another.
// Finding those takes a hash table of all new tokens, which is worth making once for a step, but not for each layer.
#pragma once

#include <cstddef>

#include "core/backend.hpp"

namespace heedful::gpu {

// 0 without an append.
size_t slot_clashes_bytes(const core::Problem& problem);

// `memory` then starts with a core::SlotClash for each sequence.
void find_slot_clashes(const core::Problem& problem, void* memory, const core::Execution& execution);

}  // namespace heedful::gpu
