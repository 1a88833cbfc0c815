// What a plan remembers of each sequence, and whether the decode or the prefill kernel takes that sequence.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/sequence.hpp"
#include "plan/key_copy.hpp"

namespace heedful::plan {

// A sequence as it stood when the plan was made. The planned rows cover the output exactly once, so that a plan stays
// safe to run when the lengths have changed since.
struct PlannedSequence {
  int32_t index;  // `batch` for the rows past the last varlen sequence
  core::TokenSpan rows;
  int32_t len_q;
  int32_t len_k;
  int32_t bad_offsets;  // cu_seqlens were bad: nothing can be resolved
};

inline size_t planned_sequences_bytes(int32_t batch) { return (batch + size_t{1}) * sizeof(PlannedSequence); }

// Returns the sequences of a plan that holds nothing else; null without a plan, or if the host knows all lengths.
inline const PlannedSequence* planned_sequences(const core::Problem& problem) {
  return static_cast<const PlannedSequence*>(problem.batching.uniform() ? nullptr : problem.scheduling.plan);
}

// Resolves a sequence, or for index `batch` the rows past the last one. With bad offsets, which are reported elsewhere,
// every sequence gets a fault.
HEEDFUL_RULE core::Sequence resolve_any(const core::Batching& batching, int32_t index, bool bad_offsets) {
  if (!bad_offsets && index < batching.batch) return core::resolve_sequence(batching, index);
  core::Sequence sequence;
  if (!bad_offsets) {
    sequence.rows = core::trailing_rows(batching);
    return sequence;
  }
  // Bad offsets cannot tell varlen rows apart, so the last entry takes them all.
  const bool varlen = static_cast<bool>(batching.cu_seqlens_q);
  sequence.rows = {varlen ? 0 : index, 0, varlen == (index == batching.batch) ? batching.q_tokens : 0};
  sequence.fault = {core::FaultKind::kStalePlan, index, 0, 0};
  return sequence;
}

HEEDFUL_RULE PlannedSequence plan_sequence(const core::Batching& batching, int32_t index, bool bad_offsets) {
  const core::Sequence sequence = resolve_any(batching, index, bad_offsets);
  return {index, sequence.rows, sequence.len_q, sequence.len_k, bad_offsets ? 1 : 0};
}

// Offsets that go bad after planning show only in their own sequences. But they also stop an append or a copy of the
// keys altogether, so a call with either must check them all again.
HEEDFUL_RULE bool rechecks_offsets(const core::Problem& problem) {
  return problem.scheduling.plan != nullptr && (problem.k_new || reads_key_copy(problem));
}

// Resolves a sequence from the current index data, but at its planned rows. It has a fault if it differs from the plan.
HEEDFUL_RULE core::Sequence resolve_planned(const core::Batching& batching, const PlannedSequence& planned,
                                            bool bad_offsets) {
  core::Sequence now;
  if (bad_offsets || planned.bad_offsets != 0) {
    now.fault = {core::FaultKind::kStalePlan, planned.index, 0, 0};
  } else if (planned.index < batching.batch) {
    now = core::resolve_sequence(batching, planned.index);
    const auto compare = [&](int32_t value, int32_t planned_value) {
      if (!now.fault && value != planned_value) {
        now.fault = {core::FaultKind::kStalePlan, planned.index, value, planned_value};
      }
    };
    compare(now.len_q, planned.len_q);
    compare(now.len_k, planned.len_k);
    compare(now.rows.count, planned.rows.count);
    compare(now.rows.start, planned.rows.start);
    // The key offsets may have been checked only when the plan was made.
    if (now.slots.start < 0 || now.slots.count > batching.k_slots - now.slots.start) compare(now.slots.start, -1);
  }
  now.rows = planned.rows;
  return now;
}

// The query lengths that send a sequence to the decode kernel. The prefill kernel takes the others.
struct DecodedLengths {
  int32_t min_len_q = 1;
  int32_t max_len_q = 0;

  HEEDFUL_RULE bool contains(int32_t len_q) const { return len_q >= min_len_q && len_q <= max_len_q; }
};

}  // namespace heedful::plan
