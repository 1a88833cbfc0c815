// The host's side of the prefill kernel: which instance runs, and how a call is divided into items.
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
  int32_t splits = 1;        // splits per block, in a uniform batch
  int32_t max_partials = 0;  // 0 if nothing is split, whatever the lengths

  void describe(std::string& name) const {
    if (cluster > 1) name += " multicast";
    if (max_partials != 0) name += " split-KV";
    if (gathers) name += " gathered";
  }

  // Encodes what a plan's work list depends on, beyond the call's options.
  int64_t plan_shape() const {
    return (int64_t{tiling.head_groups} << 32U) | (tiling.queries << 2U) | ((cluster - 1) << 1U) |
           (max_partials != 0 ? 1 : 0);
  }
};

// Returns nothing if no instance can take the call. `sms` is the number of SMs that the kernel may use.
std::optional<Choice> choose(const core::Problem& problem, int32_t sms);

// The size covers every instance that this call or a smaller one may get, since addresses and sizes affect the choice.
size_t partial_space_bytes(const core::Problem& problem, int32_t sms);

// `plan` is null for a uniform batch.
void launch(const core::Problem& problem, const Choice& choice, int32_t sms, const plan::PrefillPlan* plan,
            void* counter, std::byte* partial_space, const core::Execution& execution);

}  // namespace heedful::sm90::prefill
