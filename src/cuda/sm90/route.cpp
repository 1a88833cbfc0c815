#include "cuda/sm90/route.hpp"

#include "cuda/common/gpu_backend.hpp"
#include "cuda/sm90/prefill/value_copy.hpp"
#include "plan/prefill_splits.hpp"

namespace heedful::sm90 {
namespace {

// Up to this many rows the decode kernel keeps up with memory. Beyond it, the prefill kernel's wgmma wins.
constexpr int32_t kMaxDecodedRows = 64;
// The decode kernel's split-KV pays only where the keys far outnumber the queries.
constexpr int64_t kDecodedKeysPerQuery = 8;
static_assert(kDecodedKeysPerQuery * kMaxDecodedRows <= int64_t{2} * plan::kMinSplitKeys,
              "the prefill kernel must never split a call with few queries");

// Short self-attention stays with the prefill kernel, whose items start more cheaply.
bool may_decode(const core::Problem& problem) {
  const core::Batching& batching = problem.batching;
  return problem.scheduling.batch_invariant || batching.seqlens_k ||
         batching.max_len_k >= kDecodedKeysPerQuery * batching.max_len_q;
}

Regions divide_memory(const core::Problem& problem, const Route& route, size_t prefill_partials_bytes,
                      size_t partials_bytes) {
  const int32_t batch = problem.batching.batch;
  const size_t prefill_plan_bytes = problem.batching.uniform() ? 0 : gpu::whole_lines(plan::PrefillPlan::bytes(batch));
  Regions regions;
  regions.key_copy = gpu::whole_lines(gpu::kCounterBytes);
  regions.value_copy = regions.key_copy + gpu::key_copy_bytes(problem);
  regions.own_plan =
      regions.value_copy + gpu::whole_lines(route.copies_values() ? prefill::value_copy_bytes(problem) : 0);
  regions.prefill_partials = regions.own_plan + prefill_plan_bytes;
  regions.partials = regions.prefill_partials + prefill_partials_bytes;
  regions.workspace_end = regions.partials + partials_bytes + gpu::kLineAlignment;
  regions.planned_sequences = prefill_plan_bytes;
  regions.plan_end = prefill_plan_bytes + plan::planned_sequences_bytes(batch);
  return regions;
}

}  // namespace

Route route(const core::Problem& problem, int32_t device) {
  const core::Batching& batching = problem.batching;
  Route result;
  result.sms = gpu::check_support(problem, device);
  if (problem.q_latent) {
    const mla::Choice mla_choice = mla::choose(problem, result.sms);
    result.slim_mla = slim_mla::choose(problem, result.sms);
    if (!result.slim_mla) result.mla = mla_choice;
    // Both MLA kernels have the same partials, so this workspace also serves a shorter call that takes the slim one.
    result.regions = divide_memory(problem, result, 0, mla_choice.workspace_bytes);
    return result;
  }
  if (!gpu::must_split(problem.scheduling)) result.prefill = prefill::choose(problem, result.sms);
  const int32_t few_rows = core::min(kMaxDecodedRows, decode::max_rows(problem));
  const int32_t few_queries = core::max(few_rows / problem.shape.gqa_ratio(), 1);
  const bool all_few = batching.max_len_q <= few_queries;
  if (all_few && may_decode(problem)) result.prefill.reset();

  const plan::DecodedLengths decoded =
      result.prefill ? plan::DecodedLengths{1, few_queries} : plan::DecodedLengths{0, core::kMaxTokens};
  const decode::Choice choice = decode::choose(problem, decoded, result.sms);
  const bool mixed = !batching.uniform_q() && (batching.seqlens_k || problem.scheduling.batch_invariant);
  if (!result.prefill || mixed) result.decode = choice;
  // Partials get room even if this call has none, since a shorter call may.
  const size_t prefill_partials_bytes = all_few ? 0 : prefill::partial_space_bytes(problem, result.sms);
  result.regions = divide_memory(problem, result, prefill_partials_bytes, choice.workspace_bytes);
  return result;
}

}  // namespace heedful::sm90
