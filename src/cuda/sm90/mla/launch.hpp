// The host's side of the MLA kernel: which instance runs, how heads and keys are divided, and where the partials go.
#pragma once

#include <cstddef>

#include "cuda/sm90/mla/config.hpp"
#include "plan/decode_schedule.hpp"

namespace heedful::sm90::mla {

struct Choice {
  const Instance* instance;
  plan::DecodeLayout layout;
  int32_t cluster;
  bool gathers;
  size_t workspace_bytes;

  // If this is false, a second launch combines any partials.
  bool cooperative_combine() const {
    return instance->config.can_combine() && layout.schedule.has_at_most_two_splits();
  }

  void describe(std::string& name) const {
    if (cluster > 1) name += " multicast";
    if (gathers) name += " gathered";
    if (!cooperative_combine() && layout.partials.count != 0) name += " + combine";
  }
};

// `sms` is the number of SMs that the kernel may use.
Choice choose(const core::Problem& problem, int32_t sms);

// `plan` may be null.
void launch(const core::Problem& problem, const Choice& choice, const plan::PlannedSequence* plan, std::byte* workspace,
            gpu::Predecessor predecessor, const core::Execution& execution);

}  // namespace heedful::sm90::mla
