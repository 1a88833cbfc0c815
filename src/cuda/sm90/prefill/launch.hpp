// The host's side of the prefill kernel: which instance runs, and how a call is cut into its items.
#pragma once

#include <optional>

#include "cuda/sm90/prefill/config.hpp"

namespace heedful::sm90::prefill {

struct Choice {
  const Instance* instance;
  core::GqaPacking packing;
  plan::PrefillTiling tiling;
  int32_t cluster;
  int32_t value_slices;
  bool gathers;
  int32_t splits = 1;        // of each item's keys, in a uniform batch
  int32_t max_partials = 0;  // for parts; 0 if there are none, whatever the lengths

  void describe(std::string& name) const {
    if (cluster > 1) name += " multicast";
    if (max_partials != 0) name += " split-KV";
    if (gathers) name += " gathered";
  }

  // A plan's work list depends on these, beyond the call's options.
  int64_t plan_shape() const {
    return (int64_t{tiling.head_groups} << 32U) | (tiling.queries << 2U) | ((cluster - 1) << 1U) |
           (max_partials != 0 ? 1 : 0);
  }
};

// Nothing if no instance can take the call. `sms` are those that it may use.
std::optional<Choice> choose(const core::Problem& problem, int32_t sms);

// Enough for any instance that the call, or a smaller one, may get: addresses and sizes have a say in that.
size_t partial_space_bytes(const core::Problem& problem, int32_t sms);

// `plan` is null for a uniform batch.
void launch(const core::Problem& problem, const Choice& choice, int32_t sms, const plan::PrefillPlan* plan,
            void* counter, std::byte* partial_space, const core::Execution& execution);

}  // namespace heedful::sm90::prefill
