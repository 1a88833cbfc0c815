// The rotary embedding outside an attention kernel: on its own, and on all keys of a call.
#include "cuda/common/operations.hpp"
#include "cuda/common/token_kernel.cuh"

namespace heedful::gpu {
namespace {

struct RotaryParameters {
  TokenSharing sharing;
  bool in_runs;
  core::Fault* errors;
  core::RotaryProblem problem;
};

__global__ void __launch_bounds__(kTokenThreads, 4)
    apply_rotary_kernel(const __grid_constant__ RotaryParameters parameters) {
  const core::RotaryProblem& problem = parameters.problem;
  const core::Rotary& rotary = problem.rotary;
  arch::let_next_kernel_start();
  arch::wait_for_earlier_kernels();
  const auto locate = [&](core::CachePlace place) {
    const int32_t position = rotary.positions_q ? rotary.positions_q.at(place.outer, place.token) : place.token;
    record_fault(parameters.errors, core::check_position(rotary, place.outer, position));
    return TokenMove{true, place.outer, place, place, position};
  };
  const HeadMove heads{problem.x, problem.out, problem.heads, problem.dim, rotary, true, parameters.in_runs};
  move_tokens(parameters.sharing, locate, [&](const TokenMove& token, core::Share share) {
    heads.run(token, share, [&](auto& piece, int32_t) {
      if (core::check_position(rotary, token.sequence, token.position)) piece.divide(core::kNaN);
      return true;
    });
  });
}

struct CopyParameters {
  TokenSharing sharing;
  bool in_runs;
  core::HeadTensor copy;
  core::Problem problem;
};

HEEDFUL_DEVICE TokenMove locate_source(const core::Problem& problem, core::CachePlace destination) {
  const core::Batching& batching = problem.batching;
  const int32_t index = find_sequence(batching.cu_seqlens_k, batching.batch, destination);
  if (index == batching.batch) return {};
  const core::Sequence sequence = core::resolve_sequence(batching, index);
  const int32_t key = destination.token - sequence.slots.start;
  if (!core::sequence_keys(problem.rules, sequence.len_q, sequence.len_k).contains(key)) return {};
  const int32_t slot = sequence.leftpad + key;
  const core::CachePlace source = core::locate_slot(batching, sequence.slots, slot);
  if (core::check_page(batching, index, source.outer)) return {};
  return {true, index, source, destination, core::slot_rotary_position(problem.rotary, sequence.slots, slot)};
}

// The attention kernel that follows reports any bad index data.
__global__ void __launch_bounds__(kTokenThreads, 4)
    copy_turned_keys_kernel(const __grid_constant__ CopyParameters parameters) {
  const core::Problem& problem = parameters.problem;
  arch::let_next_kernel_start();
  arch::wait_for_earlier_kernels();
  if (has_bad_offsets(problem.batching, nullptr)) return;
  const HeadMove heads{problem.k, parameters.copy,   problem.shape.kv_heads, problem.shape.dim, problem.rotary,
                       true,      parameters.in_runs};
  move_tokens(
      parameters.sharing, [&](core::CachePlace destination) { return locate_source(problem, destination); },
      [&](const TokenMove& token, core::Share share) { heads.run(token, share, [](auto&, int32_t) { return true; }); });
}

const Kernel kApplyRotary{reinterpret_cast<const void*>(apply_rotary_kernel), kTokenThreads, 0};
const Kernel kCopyTurnedKeys{reinterpret_cast<const void*>(copy_turned_keys_kernel), kTokenThreads, 0};

}  // namespace

void apply_rotary(const core::RotaryProblem& problem, const core::Execution& execution) {
  const auto sharing = TokenSharing::of(problem.x);
  if (sharing.tokens == 0) return;
  const bool in_runs =
      moves_in_runs(problem.x, problem.dim) && moves_in_runs(problem.out, problem.dim) && turns_in_runs(problem.rotary);
  launch(kApplyRotary, sharing.grid(), execution, RotaryParameters{sharing, in_runs, execution.errors, problem});
}

void copy_turned_keys(const core::Problem& problem, const core::HeadTensor& copy, const core::Execution& execution) {
  const auto sharing = TokenSharing::of(copy);
  if (sharing.tokens == 0) return;
  const bool in_runs = moves_in_runs(problem.k, problem.shape.dim) && turns_in_runs(problem.rotary);
  launch(kCopyTurnedKeys, sharing.grid(), execution, CopyParameters{sharing, in_runs, copy, problem});
}

}  // namespace heedful::gpu
