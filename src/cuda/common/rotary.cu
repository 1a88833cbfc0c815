// The kernels that apply RoPE outside attention: apply_rotary, and the rotated copy of all keys (plan/key_copy.hpp).
#include "cuda/common/operations.hpp"
#include "cuda/common/token_kernel.cuh"

namespace heedful::gpu {
namespace {

struct RotaryParameters {
  TokenSharing sharing;
  bool vectorized;
  core::Fault* errors;
  core::RotaryProblem problem;
};

__global__ void __launch_bounds__(kTokenThreads, 4)
    apply_rotary_kernel(const __grid_constant__ RotaryParameters parameters) {
  const core::RotaryProblem& problem = parameters.problem;
  const core::Rotary& rotary = problem.rotary;
  arch::pdl_launch_dependents();
  arch::pdl_wait();
  const auto locate = [&](core::CachePlace place) {
    const int32_t position = rotary.positions_q ? rotary.positions_q.at(place.outer, place.token) : place.token;
    record_fault(parameters.errors, core::check_position(rotary, place.outer, position));
    return TokenMove{true, place.outer, place, place, position};
  };
  const HeadMove heads{problem.x, problem.out, problem.heads, problem.dim, rotary, true, parameters.vectorized};
  move_tokens(parameters.sharing, locate, [&](const TokenMove& token, core::Slice slice) {
    heads.run(token, slice, [&](auto& channels, int32_t) {
      if (core::check_position(rotary, token.sequence, token.position)) channels.divide(core::kNaN);
      return true;
    });
  });
}

struct CopyParameters {
  TokenSharing sharing;
  bool vectorized;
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
    copy_rotated_keys_kernel(const __grid_constant__ CopyParameters parameters) {
  const core::Problem& problem = parameters.problem;
  arch::pdl_launch_dependents();
  arch::pdl_wait();
  if (has_bad_offsets(problem.batching, nullptr)) return;
  const HeadMove heads{problem.k, parameters.copy,      problem.shape.kv_heads, problem.shape.dim, problem.rotary,
                       true,      parameters.vectorized};
  move_tokens(
      parameters.sharing, [&](core::CachePlace destination) { return locate_source(problem, destination); },
      [&](const TokenMove& token, core::Slice slice) { heads.run(token, slice, [](auto&, int32_t) { return true; }); });
}

const Kernel kApplyRotary{reinterpret_cast<const void*>(apply_rotary_kernel), kTokenThreads, 0};
const Kernel kCopyRotatedKeys{reinterpret_cast<const void*>(copy_rotated_keys_kernel), kTokenThreads, 0};

}  // namespace

void apply_rotary(const core::RotaryProblem& problem, const core::Execution& execution) {
  const auto sharing = TokenSharing::of(problem.x);
  if (sharing.tokens == 0) return;
  const bool vectorized = can_vectorize(problem.x, problem.dim) && can_vectorize(problem.out, problem.dim) &&
                          can_vectorize_rotary(problem.rotary);
  launch(kApplyRotary, sharing.grid(), execution, RotaryParameters{sharing, vectorized, execution.errors, problem});
}

void copy_rotated_keys(const core::Problem& problem, const core::HeadTensor& copy, const core::Execution& execution) {
  const auto sharing = TokenSharing::of(copy);
  if (sharing.tokens == 0) return;
  const bool vectorized = can_vectorize(problem.k, problem.shape.dim) && can_vectorize_rotary(problem.rotary);
  launch(kCopyRotatedKeys, sharing.grid(), execution, CopyParameters{sharing, vectorized, copy, problem});
}

}  // namespace heedful::gpu
