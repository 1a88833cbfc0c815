#include "cuda/sm90/route.hpp"

#include "core/error.hpp"
#include "cuda/devices.hpp"
#include "cuda/layout.hpp"
#include "plan/key_copy.hpp"

namespace heedful::sm90 {
namespace {

// Up to here the decode kernel keeps up with memory; beyond it, wgmma wins.
constexpr int32_t kMostDecodedRows = 64;
// Splitting keys pays only where they far outnumber the queries.
constexpr int64_t kDecodedKeysPerQuery = 8;

void check_layout(const char* name, const core::HeadTensor& tensor) {
  for (const int64_t stride : {tensor.outer_stride, tensor.token_stride, tensor.head_stride}) {
    if (stride < 0)
      core::fail(HEEDFUL_INVALID_LAYOUT, name, ": got a stride of ", stride, "; on a GPU none may be negative");
  }
  if (!gpu::has_aligned_rows(tensor)) {
    core::fail(HEEDFUL_INVALID_LAYOUT, name, ": got the address ", tensor.data, " and strides (", tensor.outer_stride,
               ", ", tensor.token_stride, ", ", tensor.head_stride, ") in ", core::name_of(tensor.dtype),
               "; on a GPU each head's row must start at a multiple of ", gpu::kAlignment, " bytes");
  }
}

void check_support(const core::Problem& problem, int32_t multiprocessors) {
  const bool mla = static_cast<bool>(problem.q_latent);
  if (problem.q.dtype == core::DType::kFloat32) {
    core::fail(HEEDFUL_INVALID_TYPE, mla ? "q_latent" : "q",
               ": got float32, which only the CPU takes; a GPU needs float16, bfloat16 or FP8");
  }
  if (mla) check_layout("q_latent", problem.q_latent);
  check_layout(mla ? "q_rope" : "q", problem.q);
  check_layout(mla ? "k_rope" : "k", problem.k);
  check_layout(mla ? "kv_latent" : "v", problem.v);
  if (problem.scheduling.sm_margin >= multiprocessors) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "sm_margin: got ", problem.scheduling.sm_margin, "; this GPU has ",
               multiprocessors, " multiprocessors, and the call needs one");
  }
}

bool must_split(const core::Scheduling& scheduling) { return scheduling.splits > 1 || scheduling.splits_per_sequence; }

// Short self-attention stays with the prefill kernel, whose items start more cheaply.
bool may_decode(const core::Problem& problem) {
  const core::Batching& batching = problem.batching;
  return problem.scheduling.batch_invariant || batching.seqlens_k ||
         batching.max_len_k >= kDecodedKeysPerQuery * batching.max_len_q;
}

Regions divide_memory(const core::Problem& problem, size_t parts_bytes) {
  const auto aligned = [](size_t bytes) { return core::round_up<size_t>(bytes, gpu::kLineAlignment); };
  const int32_t batch = problem.batching.batch;
  const size_t prefill_plan_bytes = problem.batching.uniform() ? 0 : aligned(plan::PrefillPlan::bytes(batch));
  const core::HeadTensor copy = plan::key_copy(problem, nullptr);
  const size_t copy_bytes =
      plan::reads_key_copy(problem) ? copy.outers * copy.outer_stride * core::element_bytes(copy.dtype) : 0;
  Regions regions;
  regions.key_copy = aligned(gpu::kCounterBytes);
  regions.own_plan = regions.key_copy + aligned(copy_bytes);
  regions.parts = regions.own_plan + prefill_plan_bytes;
  regions.workspace_end = regions.parts + parts_bytes + gpu::kLineAlignment;
  regions.planned_sequences = prefill_plan_bytes;
  regions.plan_end = prefill_plan_bytes + ((batch + size_t{1}) * sizeof(plan::PlannedSequence));
  return regions;
}

}  // namespace

Route route(const core::Problem& problem, int32_t device) {
  const core::Batching& batching = problem.batching;
  Route result;
  result.multiprocessors = gpu::devices().list[device].multiprocessors;
  check_support(problem, result.multiprocessors);
  result.multiprocessors -= problem.scheduling.sm_margin;

  if (problem.q_latent) {
    result.mla = mla::choose(problem, result.multiprocessors);
    result.regions = divide_memory(problem, result.mla->workspace_bytes);
    return result;
  }
  if (!must_split(problem.scheduling)) result.prefill = prefill::choose(problem, result.multiprocessors);
  const int32_t few_rows = core::min(kMostDecodedRows, decode::most_rows(problem));
  const int32_t few_queries = core::max(few_rows / problem.shape.group(), 1);
  const bool all_few = batching.max_len_q <= few_queries;
  if (all_few && may_decode(problem)) result.prefill.reset();

  const plan::DecodedLengths decoded =
      result.prefill ? plan::DecodedLengths{1, few_queries} : plan::DecodedLengths{0, core::kMaxTokens};
  const decode::Choice choice = decode::choose(problem, decoded, result.multiprocessors);
  const bool mixed = !batching.uniform_q() && (batching.seqlens_k || problem.scheduling.batch_invariant);
  if (!result.prefill || mixed) result.decode = choice;
  // The parts have room even if this call has none, since a shorter one may.
  result.regions = divide_memory(problem, choice.workspace_bytes);
  return result;
}

}  // namespace heedful::sm90
