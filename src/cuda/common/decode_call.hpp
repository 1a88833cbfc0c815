// What every kernel that shares out its work by plan/decode_work.hpp is given.
#pragma once

#include "cuda/layout.hpp"
#include "cuda/runtime.hpp"
#include "plan/decode_cut.hpp"
#include "plan/key_copy.hpp"

namespace heedful::gpu {

// What the kernel before this one in the stream is.
enum class Predecessor : uint8_t {
  kUnknown,
  kAppend,   // which is waited for only before the cache is read
  kPrefill,  // which has other sequences, so the two run side by side
};

// Where the last block at a meeting merges its parts, each meeting's counter follows the parts.
inline size_t bytes_with_counters(const plan::PartSpace& parts) {
  return parts.bytes() + (parts.meetings * kCounterBytes);
}
inline SharedCounter* counters_after(const plan::PartSpace& parts, std::byte* workspace) {
  return reinterpret_cast<SharedCounter*>(workspace + parts.bytes());
}

// Whether nothing else on the device decides what a worker's items are, or where their keys lie but a page table.
inline bool has_only_key_lengths(const core::Problem& problem) {
  const core::Batching& batching = problem.batching;
  return !batching.cu_seqlens_q && !batching.cu_seqlens_k && !batching.cu_seqlens_new && !batching.seqlens_q &&
         !batching.leftpad_k && !batching.cache_rows && !problem.scheduling.splits_per_sequence &&
         !plan::reads_key_copy(problem);
}

struct DecodeCall {
  static constexpr int32_t kMostGuessBytes = 192 * 1024;  // those of all multiprocessors fill half of L2

  plan::DecodeCut cut;
  bool queries_in_runs;
  Predecessor predecessor;
  int32_t guess_bytes;                // for each worker to prefetch, or 0 for no guess; see pipeline/first_item.cuh
  const plan::PlannedSequence* plan;  // may be null
  float* slots;                       // numbered by plan::Meeting
  core::Fault* errors;
  core::Problem problem;

  static DecodeCall of(const core::Problem& problem, const plan::DecodeCut& cut, const plan::PlannedSequence* plan,
                       void* slots, Predecessor predecessor, const core::Execution& execution) {
    const bool in_runs = moves_in_runs(problem.q, problem.shape.dim) && turns_in_runs(problem.rotary) &&
                         (!problem.q_latent || moves_in_runs(problem.q_latent, problem.shape.dim_v));
    const bool may_guess = predecessor == Predecessor::kUnknown && plan == nullptr && has_only_key_lengths(problem);
    const int32_t guessed = may_guess ? kMostGuessBytes : 0;
    DecodeCall call{cut, in_runs, predecessor, guessed, plan, static_cast<float*>(slots), execution.errors, problem};
    // A lone query stands at the last key, so nothing lies to its right.
    core::MaskRules& rules = call.problem.rules;
    if (problem.batching.q_tokens == 1 && !rules.align_start) rules.right = core::kUnbounded;
    return call;
  }

  Grid grid(uint32_t cluster = 1) const {
    return {.blocks = static_cast<uint32_t>(cut.column_workers),
            .cluster = cluster,
            .rows = static_cast<uint32_t>(cut.stretches),
            .starts_early = problem.scheduling.sm_margin == 0};
  }

  HEEDFUL_RULE int32_t slot_floats() const { return cut.slot_rows * cut.row_floats; }
  HEEDFUL_RULE float* part_row(int32_t slot, int row) const {
    return slots + (int64_t{row} * cut.row_floats) + (int64_t{slot} * slot_floats());
  }
};

}  // namespace heedful::gpu
