// The host's side of the sparse kernel.
#pragma once

#include "cuda/common/offers.hpp"
#include "cuda/sparse/config.hpp"

namespace heedful::sparse {

// Whether the call has what no dense kernel takes: sparse options, records, or MLA with no rope part.
inline bool is_needed(const core::Problem& problem) {
  return problem.sparsity != nullptr || core::is_records(problem.v.dtype) || problem.shape.dim == 0;
}

// Gives an item as many heads as fit, and as many queries as can share the union of their lists.
void pack_for_lists(const core::Problem& problem, plan::KernelShape& shape);

// Returns the GQA packing that keeps an item of `rows` inside one row of a block mask's squares, or 0 if any will do.
int32_t heads_for_mask(const core::Problem& problem, int32_t rows);

// Whether an item of `m_tiles` such packings, and a tile, then lie inside one square.
bool fits_squares(const core::Problem& problem, int32_t rows, int32_t m_tiles, int32_t tile_keys);

// These are as in decode/launch.hpp.
template <int kTarget, core::DType kType>
std::span<const Instance> instances();

void offer(const core::Problem& problem, const gpu::Target& target, std::span<const Instance> instances,
           size_t shared_budget, gpu::Offers& offers);

template <int kTarget>
void offer(const core::Problem& problem, const gpu::Target& target, size_t shared_budget, gpu::Offers& offers) {
  if constexpr (kTarget >= 80) {
    if (problem.q.dtype == core::DType::kBFloat16 && !core::is_fp8(problem.v.dtype)) {
      return sparse::offer(problem, target, instances<kTarget, core::DType::kBFloat16>(), shared_budget, offers);
    }
  }
  sparse::offer(problem, target, instances<kTarget, core::DType::kFloat16>(), shared_budget, offers);
}

}  // namespace heedful::sparse
