// The host's side of the slim MLA kernel: which calls it takes, and how their keys are split.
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

// The call must have passed mla::choose, and stays with that kernel if this returns nothing. `sms` is the number of SMs
// that the kernel may use.
std::optional<Choice> choose(const core::Problem& problem, int32_t sms);

// `plan` may be null.
void launch(const core::Problem& problem, const Choice& choice, const plan::PlannedSequence* plan, std::byte* workspace,
            gpu::Predecessor predecessor, const core::Execution& execution);

}  // namespace heedful::sm90::slim_mla
