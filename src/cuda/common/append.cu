// Writes new keys and values into a cache. A block takes a token: half its threads K, and half V.
#include "cuda/common/operations.hpp"
#include "cuda/common/token_kernel.cuh"

namespace heedful::gpu {
namespace {

constexpr int kThreads = 128;

struct Parameters {
  core::AppendProblem problem;
  bool in_runs;
  core::Fault* errors;
};

struct Destination {
  bool exists = false;
  int32_t sequence = 0;
  core::CachePlace place;
  int32_t position = 0;
  core::Fault fault;
};

HEEDFUL_DEVICE Destination by_slot(const core::AppendProblem& problem, core::CachePlace source) {
  const int32_t slot = problem.slots.at(source.outer, source.token);
  if (slot == -1) return {};
  if (const core::Fault fault = core::check_slot(problem, source, slot)) return {.fault = fault};
  const int32_t position = problem.rotary ? problem.rotary.positions_k.at(source.outer, source.token) : 0;
  return {true, source.outer, {slot / problem.k.tokens, slot % problem.k.tokens}, position};
}

HEEDFUL_DEVICE Destination by_length(const core::AppendProblem& problem, core::CachePlace source) {
  const core::Batching& batching = problem.batching;
  const int32_t index = find_sequence(batching.cu_seqlens_new, batching.batch, source);
  if (index == batching.batch) return {};
  const core::Sequence sequence = core::resolve_sequence(batching, index);
  if (sequence.appended.count == 0) return {.fault = sequence.fault};
  const int32_t token = source.token - sequence.appended.start;
  const core::CachePlace place = core::locate_slot(batching, sequence.slots, sequence.used_slots + token);
  return {true, index, place, core::new_key_rotary_position(problem.rotary, sequence, token),
          core::check_page(batching, index, place.outer)};
}

__global__ void __launch_bounds__(kThreads) append_kernel(const __grid_constant__ Parameters parameters) {
  const core::AppendProblem& problem = parameters.problem;
  arch::let_next_kernel_start();
  arch::wait_for_earlier_kernels();
  if (!problem.slots && has_bad_offsets(problem.batching, parameters.errors)) return;

  const bool keys = threadIdx.x < kThreads / 2;
  const core::Factor& scale = keys ? problem.k_scale : problem.v_scale;
  each_token(problem.k_new, [&](core::CachePlace source) {
    Destination to = problem.slots ? by_slot(problem, source) : by_length(problem, source);
    if (to.exists && !to.fault && problem.rotary)
      to.fault = core::check_position(problem.rotary, to.sequence, to.position);
    if (threadIdx.x == 0) record_fault(parameters.errors, to.fault);
    if (!to.exists || to.fault) return;
    const TokenMove move{.from = keys ? problem.k_new : problem.v_new,
                         .source = source,
                         .to = keys ? problem.k : problem.v,
                         .destination = to.place,
                         .heads = problem.shape.kv_heads,
                         .dim = keys ? problem.shape.dim : problem.shape.dim_v,
                         .rotary = problem.rotary,
                         .turns = keys,
                         .position = to.position};
    move.run({static_cast<int32_t>(threadIdx.x % (kThreads / 2)), kThreads / 2}, parameters.in_runs,
             [&](auto& piece, int32_t head) {
               if (!scale.is_one()) piece.divide(scale.at(to.sequence, head));
             });
  });
}

const Kernel kKernel{reinterpret_cast<const void*>(append_kernel), kThreads, 0};

}  // namespace

void append_kv(const core::AppendProblem& problem, const core::Execution& execution) {
  const int64_t tokens = int64_t{problem.k_new.outers} * problem.k_new.tokens;
  if (tokens == 0) return;
  const core::Shape& shape = problem.shape;
  const bool in_runs = moves_in_runs(problem.k, shape.dim) && moves_in_runs(problem.k_new, shape.dim) &&
                       moves_in_runs(problem.v, shape.dim_v) && moves_in_runs(problem.v_new, shape.dim_v) &&
                       turns_in_runs(problem.rotary);
  launch(kKernel, token_grid(tokens), execution, Parameters{problem, in_runs, execution.errors});
}

}  // namespace heedful::gpu
