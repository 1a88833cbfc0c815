// The host's side of the prefill kernel: which instance runs, and how a call is cut into its items.
#pragma once

#include <optional>

#include "cuda/sm90/prefill/config.hpp"

namespace heedful::sm90::prefill {

struct Choice {
  const Instance* instance;
  core::RowPacking packing;
  plan::PrefillCut cut;
  int32_t cluster;
  int32_t value_parts;
  int32_t parts = 1;       // of each item's keys, in a uniform batch
  int32_t most_slots = 0;  // for parts; 0 if there are none, whatever the lengths

  // Part of the kernel's name, and so of what a plan is made for: a pair's items are twice as large.
  const char* variant() const {
    if (most_slots != 0) return cluster > 1 ? " paired in parts" : " in parts";
    return cluster > 1 ? " paired" : "";
  }
};

// Nothing if no instance can take the call. `multiprocessors` are those that it may use.
std::optional<Choice> choose(const core::Problem& problem, int32_t multiprocessors);

// Enough for any instance that the call, or a smaller one, may get: addresses and sizes have a say in that.
size_t part_space_bytes(const core::Problem& problem, int32_t multiprocessors);

// `plan` is null for a uniform batch.
void launch(const core::Problem& problem, const Choice& choice, int32_t multiprocessors, const plan::PrefillPlan* plan,
            void* counter, std::byte* part_space, const core::Execution& execution);

}  // namespace heedful::sm90::prefill
