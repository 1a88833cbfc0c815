// The host's side of the decode kernel: which instance runs, how keys are split, and where the partials go.
#pragma once

#include <cstddef>

#include "cuda/sm90/decode/config.hpp"
#include "plan/decode_schedule.hpp"

namespace heedful::sm90::decode {

struct Choice {
  const Instance* instance;
  plan::DecodeLayout layout;
  size_t workspace_bytes;

  void describe(std::string& name) const {
    if (layout.schedule.log_kv_heads != 0) name += " joined heads";
    if (layout.schedule.head_groups_per_kv_head > 1 && layout.schedule.decoded.contains(0)) name += " divided heads";
  }
};

// The most rows (queries x heads of a KV head) that one item of this call's instance holds.
int32_t max_rows(const core::Problem& problem);

// `sms` is the number of SMs that the kernel may use.
Choice choose(const core::Problem& problem, plan::DecodedLengths decoded, int32_t sms);

// `plan` may be null.
void launch(const core::Problem& problem, const Choice& choice, const plan::PlannedSequence* plan, std::byte* workspace,
            gpu::Predecessor predecessor, const core::Execution& execution);

}  // namespace heedful::sm90::decode
