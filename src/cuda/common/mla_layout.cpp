#include "cuda/common/mla_layout.hpp"

#include "cuda/common/combine_kernel.hpp"

namespace heedful::gpu {
namespace {

// A sequence's queries should be one block, so that all head groups read its cache together, and only once from DRAM.
int32_t max_block_queries(const core::Problem& problem) {
  constexpr int32_t kMaxQueries = 8;
  return problem.scheduling.batch_invariant ? 1 : core::clamp(problem.batching.max_len_q, 1, kMaxQueries);
}

int32_t block_queries(const core::Problem& problem) {
  const core::Batching& batching = problem.batching;
  if (!batching.cu_seqlens_q || batching.batch == 0) return max_block_queries(problem);
  const int64_t mean = (int64_t{batching.q_tokens} + (batching.batch / 2)) / batching.batch;
  return static_cast<int32_t>(core::clamp<int64_t>(mean, 1, max_block_queries(problem)));
}

plan::DecodeLayout lay_out(const core::Problem& problem, MlaTile tile, int32_t queries, int32_t ctas) {
  constexpr int32_t kUnsplitKeys = 128;
  const plan::DecodeKernel kernel{.rows = tile.rows,
                                  .max_heads = tile.rows / queries,
                                  .tile_keys = tile.keys,
                                  .tile_bytes = tile.bytes(core::element_bytes(problem.v.dtype)),
                                  .unsplit_tiles = core::max(kUnsplitKeys / tile.keys, 2),
                                  .partial_channels = tile.latent,
                                  .limits_splits = false,
                                  .fp16_partials = tile.fp16_partials};
  return plan::lay_out_decode(problem, kernel, {0, core::kMaxTokens}, ctas);
}

}  // namespace

MlaLayout lay_out_mla(const core::Problem& problem, MlaTile tile, int32_t ctas) {
  MlaLayout result{lay_out(problem, tile, block_queries(problem), ctas), 0};
  // The workspace must also serve calls with other lengths, whose blocks hold other numbers of queries.
  for (int32_t queries = 1; queries <= max_block_queries(problem); ++queries) {
    const plan::PartialSpace partials = lay_out(problem, tile, queries, ctas).partials;
    result.partials_bytes = core::max(result.partials_bytes, PartialList::bytes_with(partials));
  }
  return result;
}

}  // namespace heedful::gpu
