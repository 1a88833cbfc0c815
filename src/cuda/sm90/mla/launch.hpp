// The host's side of the MLA kernel: which instance runs, how heads and keys are cut, and where the parts go.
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

  // Otherwise a second launch merges any parts.
  bool cooperative_combine() const {
    return instance->config.can_combine() && layout.schedule.has_at_most_two_splits();
  }

  void describe(std::string& name) const {
    if (cluster > 1) name += " multicast";
    if (gathers) name += " gathered";
    if (!cooperative_combine() && layout.partials.count != 0) name += " + combine";
  }
};

// `sms` are those that it may use.
Choice choose(const core::Problem& problem, int32_t sms);

// `plan` may be null.
void launch(const core::Problem& problem, const Choice& choice, const plan::PlannedSequence* plan, std::byte* workspace,
            gpu::Predecessor predecessor, const core::Execution& execution);

}  // namespace heedful::sm90::mla
