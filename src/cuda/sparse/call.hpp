// What a kernel with sparse options is given beside a gpu::Call.
#pragma once

#include <type_traits>

#include "core/sparsity.hpp"
#include "cuda/common/offers.hpp"
#include "cuda/sparse/unions.hpp"
#include "plan/divisor.hpp"

namespace heedful::sparse {

inline constexpr int kScaleBytes = 16;  // in shared memory, for each record of a stage

struct Call {
  plan::Divisor list_block;
  plan::Divisor
      pages[2];      // NOLINT(modernize-avoid-c-arrays): the slots of a page, in the first cache and the extra one
  bool reuses_keys;  // A step's queries read a key at about the same time, but a prompt's come back to it.
  Takes takes;
  Unions unions;
  core::Sparsity sparsity;
  core::Problem given;  // With key lists, the gpu::Call has only the stand-in that was scheduled.

  static Call of(const gpu::Launch& launch) {
    const core::Problem& given = launch.given;
    const core::Sparsity sparsity = given.sparsity != nullptr ? *given.sparsity : core::Sparsity{};
    const auto page_of = [](const core::HeadTensor& cache) { return plan::Divisor(core::max(cache.tokens, 1)); };
    return {plan::Divisor(sparsity.lists.block_size),
            {page_of(given.v), page_of(sparsity.extra.v)},
            given.batching.max_len_q > kMaxSharers,
            launch.takes,
            launch.unions,
            sparsity,
            given};
  }
};

// A prefill kernel's parameters, with the options that its sparse instances need.
template <class Parameters>
struct WithSparsity : Parameters {
  core::Sparsity sparsity;
};

template <class Parameters, bool kSparse>
using ParametersOf = std::conditional_t<kSparse, WithSparsity<Parameters>, Parameters>;

template <class Parameters>
void launch_prefill(const gpu::Launch& launch, const gpu::Kernel& kernel, const Parameters& parameters) {
  const core::Sparsity* const sparsity = launch.given.sparsity;
  if (sparsity == nullptr) return gpu::launch(kernel, launch.grid, launch.execution, parameters);
  gpu::launch(kernel, launch.grid, launch.execution, WithSparsity<Parameters>{parameters, *sparsity});
}

// The stand-in has no RoPE, but a kernel rotates the queries as it loads them.
inline gpu::Call call_with_rotary(const gpu::Launch& launch) {
  gpu::Call call = launch.call;
  call.problem.rotary = launch.given.rotary;
  call.queries_vectorized = gpu::has_vectorized_queries(launch.given);
  return call;
}

}  // namespace heedful::sparse
