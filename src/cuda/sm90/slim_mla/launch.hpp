// The host's side of the slim MLA kernel: which calls it takes, and how their keys are cut.
#pragma once

#include <cstddef>
#include <optional>

#include "cuda/sm90/slim_mla/config.hpp"
#include "plan/decode_schedule.hpp"

namespace heedful::sm90::slim_mla {

struct Choice {
  const Instance* instance;
  plan::DecodeLayout layout;
};

// For a call that the other MLA kernel has accepted; none if it stays with that. `sms` are those that it
// may use.
std::optional<Choice> choose(const core::Problem& problem, int32_t sms);

// `plan` may be null.
void launch(const core::Problem& problem, const Choice& choice, const plan::PlannedSequence* plan, std::byte* workspace,
            gpu::Predecessor predecessor, const core::Execution& execution);

}  // namespace heedful::sm90::slim_mla
