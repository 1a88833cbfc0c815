#include "cuda/common/mla_layout.hpp"

#include "cuda/common/merge_parts.hpp"

namespace heedful::gpu {
namespace {

// A sequence's queries should be one block, so that its cache is read from DRAM once, by all columns at the same time.
int32_t most_packed_queries(const core::Problem& problem) {
  constexpr int32_t kMost = 8;
  return problem.scheduling.batch_invariant ? 1 : core::clamp(problem.batching.max_len_q, 1, kMost);
}

int32_t packed_queries(const core::Problem& problem) {
  const core::Batching& batching = problem.batching;
  if (!batching.cu_seqlens_q || batching.batch == 0) return most_packed_queries(problem);
  const int64_t mean = (int64_t{batching.q_tokens} + (batching.batch / 2)) / batching.batch;
  return static_cast<int32_t>(core::clamp<int64_t>(mean, 1, most_packed_queries(problem)));
}

plan::DecodeLayout lay_out(const core::Problem& problem, MlaTile tile, int32_t queries, int32_t workers) {
  constexpr int32_t kUnsplitKeys = 128;
  const plan::DecodeKernel kernel{.rows = tile.rows,
                                  .most_heads = tile.rows / queries,
                                  .tile_keys = tile.keys,
                                  .tile_bytes = tile.bytes(core::element_bytes(problem.v.dtype)),
                                  .unsplit_tiles = core::max(kUnsplitKeys / tile.keys, 2),
                                  .part_channels = tile.latent,
                                  .limits_parts = false,
                                  .narrow_parts = tile.narrow_parts};
  return plan::lay_out_decode(problem, kernel, {0, core::kMaxTokens}, workers);
}

}  // namespace

MlaLayout lay_out_mla(const core::Problem& problem, MlaTile tile, int32_t workers) {
  MlaLayout result{lay_out(problem, tile, packed_queries(problem), workers), 0};
  // A call with other lengths packs its rows otherwise.
  for (int32_t queries = 1; queries <= most_packed_queries(problem); ++queries) {
    const plan::PartSpace parts = lay_out(problem, tile, queries, workers).parts;
    result.parts_bytes = core::max(result.parts_bytes, PartList::bytes_with(parts));
  }
  return result;
}

}  // namespace heedful::gpu
