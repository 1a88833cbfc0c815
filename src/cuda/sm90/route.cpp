#include "cuda/sm90/route.hpp"

#include "cuda/common/gpu_backend.hpp"
#include "cuda/sm90/prefill/value_copy.hpp"
#include "plan/prefill_splits.hpp"

namespace heedful::sm90 {
namespace {

// Up to here the decode kernel keeps up with memory; beyond it, wgmma wins.
constexpr int32_t kMaxDecodedRows = 64;
// Splitting keys pays only where they far outnumber the queries.
constexpr int64_t kDecodedKeysPerQuery = 8;
static_assert(kDecodedKeysPerQuery * kMaxDecodedRows <= int64_t{2} * plan::kMinSplitKeys,
              "few queries never make prefill parts");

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
    const mla::Choice wide = mla::choose(problem, result.sms);
    result.slim_mla = slim_mla::choose(problem, result.sms);
    if (!result.slim_mla) result.mla = wide;
    // The slim kernel's parts are the same, so a call with fewer queries may take it.
    result.regions = divide_memory(problem, result, 0, wide.workspace_bytes);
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
  // The parts have room even if this call has none, since a shorter one may.
  const size_t prefill_partials_bytes = all_few ? 0 : prefill::partial_space_bytes(problem, result.sms);
  result.regions = divide_memory(problem, result, prefill_partials_bytes, choice.workspace_bytes);
  return result;
}

}  // namespace heedful::sm90
