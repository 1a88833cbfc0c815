// The append kernel writes new keys and values into a KV cache, with RoPE and quantisation if the call asks for them.
#include "cuda/common/append_places.cuh"
#include "cuda/common/operations.hpp"

namespace heedful::gpu {
namespace {

struct Parameters {
  TokenSharing sharing;
  bool vectorized;
  core::Fault* errors;
  core::AppendProblem problem;
};

// In a decode step a CTA has one token. The last threads prefetch its heads while the first warp looks up its slot.
HEEDFUL_DEVICE void prefetch_first_token(const core::HeadTensor& tensor, int32_t dim, const Parameters& parameters) {
  constexpr int kHeadLines = 4;
  const int index = kTokenThreads - 1 - static_cast<int>(threadIdx.x);
  const int byte = index % kHeadLines * arch::kLineBytes;
  if (parameters.sharing.cta_tokens > 1 || index / kHeadLines >= parameters.problem.shape.kv_heads ||
      byte >= dim * core::element_bytes(tensor.dtype)) {
    return;
  }
  const void* const row = tensor.row(blockIdx.x / tensor.tokens, blockIdx.x % tensor.tokens, index / kHeadLines);
  arch::prefetch_line(static_cast<const char*>(row) + byte);
}

__global__ void __launch_bounds__(kTokenThreads, 3) append_kernel(const __grid_constant__ Parameters parameters) {
  const core::AppendProblem& problem = parameters.problem;
  // The wait comes first, so that the next kernel may read anything but the cache without a PDL wait of its own.
  arch::pdl_wait();
  arch::pdl_launch_dependents();
  prefetch_first_token(problem.k_new, problem.shape.dim, parameters);
  prefetch_first_token(problem.v_new, problem.shape.dim_v, parameters);
  if (!problem.slots && has_bad_offsets(problem.batching, parameters.errors)) return;

  const auto locate = [&](core::CachePlace source) { return place_new_token(problem, source, parameters.errors); };
  // Half of a token's threads take K, and half V.
  move_tokens(parameters.sharing, locate, [&](const TokenMove& token, core::Slice slice) {
    const int32_t half = slice.count / 2;
    const bool keys = slice.index < half;
    const core::Factor& scale = keys ? problem.k_scale : problem.v_scale;
    const HeadMove heads{.from = keys ? problem.k_new : problem.v_new,
                         .to = keys ? problem.k : problem.v,
                         .heads = problem.shape.kv_heads,
                         .dim = keys ? problem.shape.dim : problem.shape.dim_v,
                         .rotary = problem.rotary,
                         .rotates = keys,
                         .vectorized = parameters.vectorized};
    append_heads(heads, token, scale, {keys ? slice.index : slice.index - half, half}, [&](int32_t head) {
      record_fault(parameters.errors,
                   core::check_divisors(problem.k_scale, problem.v_scale, problem.is_mla, token.sequence, head));
    });
  });
}

const Kernel kKernel{reinterpret_cast<const void*>(append_kernel), kTokenThreads, 0};

}  // namespace

bool append_kv(const core::AppendProblem& problem, const core::Execution& execution) {
  const auto sharing = TokenSharing::of(problem.k_new);
  if (sharing.tokens == 0) return false;
  launch(kKernel, sharing.grid(), execution,
         Parameters{sharing, can_vectorize_append(problem), execution.errors, problem});
  return true;
}

}  // namespace heedful::gpu
