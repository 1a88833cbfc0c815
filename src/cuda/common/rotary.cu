// The rotary embedding outside an attention kernel: on its own, and on all keys of a call.
#include "cuda/common/operations.hpp"
#include "cuda/common/token_kernel.cuh"
#include "plan/key_copy.hpp"

namespace heedful::gpu {
namespace {

constexpr int kThreads = 64;  // one piece each for eight heads of dim 128

HEEDFUL_DEVICE core::Share block_share() { return {static_cast<int32_t>(threadIdx.x), kThreads}; }

struct RotaryParameters {
  core::RotaryProblem problem;
  bool in_runs;
  core::Fault* errors;
};

__global__ void __launch_bounds__(kThreads) apply_rotary_kernel(const __grid_constant__ RotaryParameters parameters) {
  const core::RotaryProblem& problem = parameters.problem;
  const core::Rotary& rotary = problem.rotary;
  arch::let_next_kernel_start();
  arch::wait_for_earlier_kernels();
  each_token(problem.x, [&](core::CachePlace place) {
    const int32_t position = rotary.positions_q ? rotary.positions_q.at(place.outer, place.token) : place.token;
    const core::Fault fault = core::check_position(rotary, place.outer, position);
    if (threadIdx.x == 0) record_fault(parameters.errors, fault);
    const TokenMove move{problem.x, place, problem.out, place, problem.heads, problem.dim, rotary, true, position};
    move.run(block_share(), parameters.in_runs, [&](auto& piece, int32_t) {
      if (fault) piece.divide(core::kNaN);
    });
  });
}

struct CopyParameters {
  core::Problem problem;
  core::HeadTensor copy;
  bool in_runs;
};

// The attention kernel that follows reports any bad index data.
__global__ void __launch_bounds__(kThreads) copy_turned_keys_kernel(const __grid_constant__ CopyParameters parameters) {
  const core::Problem& problem = parameters.problem;
  const core::Batching& batching = problem.batching;
  arch::let_next_kernel_start();
  arch::wait_for_earlier_kernels();
  if (has_bad_offsets(batching, nullptr)) return;
  each_token(parameters.copy, [&](core::CachePlace destination) {
    const int32_t index = find_sequence(batching.cu_seqlens_k, batching.batch, destination);
    if (index == batching.batch) return;
    const core::Sequence sequence = core::resolve_sequence(batching, index);
    const int32_t key = destination.token - sequence.slots.start;
    if (!core::sequence_keys(problem.rules, sequence.len_q, sequence.len_k).contains(key)) return;
    const int32_t slot = sequence.leftpad + key;
    const core::CachePlace source = core::locate_slot(batching, sequence.slots, slot);
    if (core::check_page(batching, index, source.outer)) return;
    const TokenMove move{.from = problem.k,
                         .source = source,
                         .to = parameters.copy,
                         .destination = destination,
                         .heads = problem.shape.kv_heads,
                         .dim = problem.shape.dim,
                         .rotary = problem.rotary,
                         .turns = true,
                         .position = core::slot_rotary_position(problem.rotary, sequence.slots, slot)};
    move.run(block_share(), parameters.in_runs, [](auto&, int32_t) {});
  });
}

const Kernel kApplyRotary{reinterpret_cast<const void*>(apply_rotary_kernel), kThreads, 0};
const Kernel kCopyTurnedKeys{reinterpret_cast<const void*>(copy_turned_keys_kernel), kThreads, 0};

}  // namespace

void apply_rotary(const core::RotaryProblem& problem, const core::Execution& execution) {
  const int64_t tokens = int64_t{problem.x.outers} * problem.x.tokens;
  if (tokens == 0) return;
  const bool in_runs =
      moves_in_runs(problem.x, problem.dim) && moves_in_runs(problem.out, problem.dim) && turns_in_runs(problem.rotary);
  launch(kApplyRotary, token_grid(tokens), execution, RotaryParameters{problem, in_runs, execution.errors});
}

void copy_turned_keys(const core::Problem& problem, const core::HeadTensor& copy, const core::Execution& execution) {
  const int64_t tokens = int64_t{copy.outers} * copy.tokens;
  if (tokens == 0) return;
  const bool in_runs = moves_in_runs(problem.k, problem.shape.dim) && turns_in_runs(problem.rotary);
  launch(kCopyTurnedKeys, token_grid(tokens), execution, CopyParameters{problem, copy, in_runs});
}

}  // namespace heedful::gpu
