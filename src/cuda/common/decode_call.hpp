// The parameters common to all kernels that divide their work by stream-K (plan/stream_k.hpp).
#pragma once

#include "cuda/layout.hpp"
#include "cuda/runtime.hpp"
#include "plan/decode_schedule.hpp"
#include "plan/key_copy.hpp"

namespace heedful::gpu {

// The kernel ahead of this one in the stream, which decides where the PDL wait goes.
enum class Predecessor : uint8_t {
  kUnknown,
  kAppend,   // the wait comes only before the cache is read
  kPrefill,  // it has other sequences, so the two kernels run side by side
};

// Where the attention kernel combines its own partials, the split groups' counters follow them in the workspace.
inline size_t bytes_with_counters(const plan::PartialSpace& partials) {
  return partials.bytes() + (partials.split_groups * kCounterBytes);
}
inline SharedCounter* counters_after(const plan::PartialSpace& partials, std::byte* workspace) {
  return reinterpret_cast<SharedCounter*>(workspace + partials.bytes());
}

// Whether seqlens_k and a page table are the only index data that decide a CTA's items and where their keys lie.
inline bool has_only_key_lengths(const core::Problem& problem) {
  const core::Batching& batching = problem.batching;
  return !batching.cu_seqlens_q && !batching.cu_seqlens_k && !batching.cu_seqlens_new && !batching.seqlens_q &&
         !batching.leftpad_k && !batching.cache_rows && !problem.scheduling.splits_per_sequence &&
         !plan::reads_key_copy(problem);
}

struct DecodeCall {
  static constexpr int32_t kMaxSpeculativeBytes = 192 * 1024;  // per SM; all SMs together fill half of L2

  plan::DecodeSchedule schedule;
  bool queries_vectorized;
  Predecessor predecessor;
  int32_t speculative_bytes;          // per CTA; 0 for no speculative prefetch (pipeline/first_item.cuh)
  const plan::PlannedSequence* plan;  // may be null
  float* partials;                    // indexed by plan::SplitGroup::partial
  core::Fault* errors;
  core::Problem problem;

  static DecodeCall of(const core::Problem& problem, const plan::DecodeSchedule& schedule,
                       const plan::PlannedSequence* plan, void* partials, Predecessor predecessor,
                       const core::Execution& execution) {
    const bool vectorized = can_vectorize(problem.q, problem.shape.dim) && can_vectorize_rotary(problem.rotary) &&
                            (!problem.q_latent || can_vectorize(problem.q_latent, problem.shape.dim_v));
    const bool may_speculate = predecessor == Predecessor::kUnknown && plan == nullptr && has_only_key_lengths(problem);
    const int32_t speculative_bytes = may_speculate ? kMaxSpeculativeBytes : 0;
    DecodeCall call{schedule,         vectorized, predecessor, speculative_bytes, plan, static_cast<float*>(partials),
                    execution.errors, problem};
    // A single query is aligned with the last key, so a right bound hides nothing.
    core::MaskRules& rules = call.problem.rules;
    if (problem.batching.q_tokens == 1 && !rules.align_start) rules.right = core::kUnbounded;
    return call;
  }

  Grid grid(uint32_t cluster = 1) const {
    return {.ctas = static_cast<uint32_t>(schedule.head_group_ctas),
            .cluster = cluster,
            .rows = static_cast<uint32_t>(schedule.ranges),
            .uses_pdl = problem.scheduling.sm_margin == 0};
  }

  HEEDFUL_RULE int32_t partial_floats() const { return schedule.partial_rows * schedule.row_floats; }
  HEEDFUL_RULE float* partial_row(int32_t partial, int row) const {
    return partials + (int64_t{row} * schedule.row_floats) + (int64_t{partial} * partial_floats());
  }
};

}  // namespace heedful::gpu
