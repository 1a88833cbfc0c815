// What all warps load together: an item's queries, and its tiles of K and V.
#pragma once

#include "cuda/common/queries.cuh"
#include "cuda/sm80/shared.cuh"

namespace heedful::sm80 {

template <class Tile>
HEEDFUL_DEVICE void clear_tile(Tile& tile) {
  for (uint32_t chunk = threadIdx.x; chunk < sizeof(tile) / sizeof(uint4); chunk += kThreads) {
    reinterpret_cast<uint4*>(tile.bytes)[chunk] = {};
  }
}

// Rows with no query, and channels past the dim, are zero. The loads end with the next wait for copies and barrier.
template <Config kConfig, bool kLatent, class Tile>
HEEDFUL_DEVICE void load_queries(Tile& tile, const gpu::DecodeCall& call, const core::WorkItem& item) {
  const core::HeadTensor& q = kLatent ? call.problem.q_latent : call.problem.q;
  if (!call.queries_in_runs || q.dtype != kConfig.type || (!kLatent && call.problem.rotary)) {
    clear_tile(tile);
    __syncthreads();
    return gpu::load_queries<kConfig.type, kConfig.fp8_cache, kLatent>(tile, call, item, all_threads());
  }
  constexpr int kRowThreads = arch::kChunksPerPanelRow;
  const int chunks = (kLatent ? call.problem.shape.dim_v : call.problem.shape.dim) / gpu::kRunChannels;
#pragma unroll 1
  for (int index = threadIdx.x / kRowThreads; index < kConfig.rows(); index += kThreads / kRowThreads) {
    const tile::Row row = gpu::rows_from(call, 0).at(item, index);
    const auto* const source = static_cast<const uint4*>(q.row(item.rows.outer, row.out_token, row.head));
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int chunk = (panel * kRowThreads) + (threadIdx.x % kRowThreads);
      arch::copy_part_of_chunk(tile.address(index, chunk), source + chunk,
                               row.live && chunk < chunks ? arch::kChunkBytes : 0);
    }
  }
}

// This warp's rows of one tile: a whole period of the swizzle at least, so some warps may have none.
template <Config kConfig>
class TileLoad {
 public:
  HEEDFUL_DEVICE TileLoad(const gpu::DecodeCall& call, gpu::DecodeItem& item, int index, int warp)
      : call_(call),
        item_(item),
        keys_(item.work.tiles.at(index, kConfig.tile_keys())),
        first_row_(warp * kWarpKeys),
        rows_(call.problem.batching, item.work, keys_, first_row_ % kConfig.tile_keys(), false) {
    gpu::spoil(call, item, rows_.fault);
  }

  HEEDFUL_DEVICE void start_keys(typename Shared<kConfig>::Keys& tile) const {
    const core::Problem& problem = call_.problem;
    const Rows rows = plan::reads_key_copy(problem)
                          ? Rows(problem.batching, item_.work, keys_, first_row_ % kConfig.tile_keys(), true)
                          : rows_;
    start(rows, problem.k, problem.shape.dim, tile);
  }

  HEEDFUL_DEVICE void start_values(typename Shared<kConfig>::Values& tile) const {
    start(rows_, call_.problem.v, call_.problem.shape.dim_v, tile);
  }

 private:
  static constexpr int kWarpKeys = core::max(kConfig.tile_keys() / kWarps, 8);
  using Rows = tile::GatheredRows<kWarpKeys>;

  template <class Tile>
  HEEDFUL_DEVICE void start(const Rows& rows, const core::HeadTensor& tensor, int32_t dim, Tile& tile) const {
    if (kWarps * kWarpKeys > kConfig.tile_keys() && first_row_ >= kConfig.tile_keys()) return;
    const arch::Reuse reuse = kConfig.role == Role::kPrefill ? arch::Reuse::kLikely : gpu::reuse_of(call_, item_.work);
    rows.template copy<Tile>(tensor, item_.work.kv_head, {0, dim * kConfig.element_bytes()},
                             tile.address(first_row_, 0), reuse);
  }

  const gpu::DecodeCall& call_;
  const gpu::DecodeItem& item_;
  const core::KeyTile keys_;
  const int first_row_;
  const Rows rows_;
};

}  // namespace heedful::sm80
