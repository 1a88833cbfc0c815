// What a plan remembers of each sequence, so that a call can tell if the lengths have changed since.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/sequence.hpp"
#include "plan/key_copy.hpp"
#include "plan/task.hpp"

namespace heedful::plan {

// A sequence as it stood when the plan was made. The planned rows cover the output exactly once, so that a plan stays
// safe to run when the lengths have changed since.
struct PlannedSequence {
  int32_t index;  // `batch` for the rows past the last varlen sequence
  core::TokenSpan rows;
  int32_t len_q;
  int32_t len_k;
  int32_t bad_offsets;  // cu_seqlens were bad: nothing can be resolved
  int32_t prefix;       // its longest shared prefix, or kNone
  int32_t shared_keys;  // where that ends
};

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
  return {index, sequence.rows, sequence.len_q, sequence.len_k, bad_offsets ? 1 : 0, kNone, 0};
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
    if (!now.fault && (now.slots.start < 0 || now.slots.count > batching.k_slots - now.slots.start)) {
      now.fault = {core::FaultKind::kStalePlan, planned.index, now.slots.start, 0};
    }
  }
  now.rows = planned.rows;
  return now;
}

}  // namespace heedful::plan
