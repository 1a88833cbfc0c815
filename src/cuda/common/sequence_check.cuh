// Checks one sequence's index data against its plan and its tensors.
#pragma once

#include "core/lookups.hpp"
#include "cuda/common/record_fault.cuh"
#include "plan/planned_sequence.hpp"

namespace heedful::gpu {

struct CheckedSequence {
  core::TokenSpan rows;
  bool is_bad;
};

// Every item of a sequence poisons itself at a bad page of the keys that all its queries see. So this takes only the
// others.
HEEDFUL_DEVICE core::Fault check_unshared_keys(const core::Problem& problem, int32_t index,
                                               const core::Sequence& sequence) {
  const core::Slice lanes{arch::lane(), arch::kWarpThreads};
  core::BlockKeys keys{};
  if (sequence.len_q > 0) keys = core::block_keys(problem.rules, 0, sequence.len_q, sequence.len_q, sequence.len_k);
  const core::KeyRange window = keys.reachable.window;
  // No item reads the positions of a copy of the keys.
  if (keys.common.size() == 0 || plan::reads_key_copy(problem)) keys.common = {window.begin, window.begin};
  core::Fault fault;
#pragma unroll 1
  for (int range = 0; range < 3 && !fault; ++range) {
    const core::KeyRange edge =
        range == 1 ? core::KeyRange{window.begin, keys.common.begin} : core::KeyRange{keys.common.end, window.end};
    fault = core::check_keys(problem, index, sequence, range == 0 ? keys.reachable.sinks : edge, lanes);
  }
  return fault;
}

// A whole warp calls this. `planned` is null without a plan. With a plan, index `batch` is the rows past the last
// sequence. Without kPages no sequence may need check_unshared_keys, and without kAppends the call has no append and no
// RoPE.
template <bool kPages, bool kAppends>
HEEDFUL_DEVICE CheckedSequence check_sequence(const core::Problem& problem, const plan::PlannedSequence* planned,
                                              int32_t index, int32_t one_block_queries, core::Fault* errors) {
  const core::Batching& batching = problem.batching;
  const bool has_offsets = batching.cu_seqlens_q || batching.cu_seqlens_k || batching.cu_seqlens_new;
  const bool bad_offsets =
      kAppends && has_offsets && plan::rechecks_offsets(problem) &&
      __any_sync(arch::kAllLanes, finds_bad_offset(batching, errors, arch::lane(), arch::kWarpThreads));
  const core::Sequence sequence = planned != nullptr ? plan::resolve_planned(batching, planned[index], bad_offsets)
                                                     : core::resolve_sequence(batching, index);
  core::Fault fault = sequence.fault;
  if (!fault && sequence.len_q > 0 && problem.scheduling.splits_per_sequence) {
    const int32_t splits = problem.scheduling.splits_per_sequence[index];
    if (splits < 1) fault = {core::FaultKind::kSplits, index, splits, core::kMaxTokens};
  }
  if (kPages && !fault && index < batching.batch && core::has_lookups(problem)) {
    // A block's items read all of its keys between them, and a poisoned partial poisons its rows.
    if (sequence.len_q > one_block_queries || plan::reads_key_copy(problem))
      fault = check_unshared_keys(problem, index, sequence);
    if (kAppends && !fault && (problem.k_new || problem.rotary)) {
      fault = core::check_lookups(problem, index, sequence, {}, {arch::lane(), arch::kWarpThreads});
    }
  }
  record_fault(errors, fault);
  return {sequence.rows, __any_sync(arch::kAllLanes, static_cast<bool>(fault)) != 0};
}

}  // namespace heedful::gpu
