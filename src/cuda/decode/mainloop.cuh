// One item's way through a CTA: its queries, its pipeline of tiles, and its epilogue.
#pragma once

#include "cuda/decode/epilogue.cuh"
#include "cuda/tile/segment_totals.cuh"

namespace heedful::decode {

// Waits until at most `pending` groups of copies are under way.
HEEDFUL_DEVICE void wait_for_copies(int pending) {
  static_assert(kMaxStages == 2);
  if (pending == 0) arch::cp_async_wait<0>();
  if (pending == 1) arch::cp_async_wait<1>();
  if (pending == 2) arch::cp_async_wait<2>();
}

// `Tiles` is a Loader, or a class with the same functions that finds its keys in another way.
template <class Tiles, Config kConfig, class Given>
HEEDFUL_DEVICE void attend(const Given& parameters, const Shared<kConfig>& shared, core::WorkItem& item, int warp) {
  constexpr int kSegmentTiles = tile::kSegmentKeys / kConfig.tile_keys();
  const gpu::Call& call = parameters.call;
  const int stages = parameters.stages;
  const auto roles = Roles<kConfig>::of(gpu::count_live_rows(item, call.packing()));
  const int query_rows = core::round_up(roles.live_rows, kConfig.warp_rows());

  Tiles loader(parameters, shared, item, warp);
  const int tiles = item.tiles.count();
  loader.prefetch_start();
  loader.load_queries(query_rows);
  arch::cp_async_commit();
  gpu::wait_for_cache(call);
#pragma unroll 1
  for (int index = 0; index < stages; ++index) {
    if (index < tiles) loader.load_tile(index, index);
    arch::cp_async_commit();
  }
  Attention<kConfig> attention(call, shared, item, roles, warp);
  wait_for_copies(stages);
  __syncthreads();
  if (loader.rescales_queries()) {
    loader.rescale_queries(query_rows);
    __syncthreads();
  }
  attention.take_queries(loader.rescales_queries());

  // Where each warp multiplies just the keys that it loads, the warps need not keep in step.
  const bool is_independent = kConfig.subtiles() == kWarps && roles.key_warps() == kWarps;
  const auto sync = [&] { is_independent ? __syncwarp() : __syncthreads(); };
  tile::SegmentTotals<kConfig.warp_channels() / 2> totals[kConfig.m_tiles];
  int index = 0;
  int stage = 0;
  do {
    attention.reset();
#pragma unroll 1
    for (const int end = min(tiles, index + kSegmentTiles); index < end; ++index) {
      wait_for_copies(stages - 1);
      loader.finish_tile(stage);
      sync();
      loader.add_tile(attention, index, stage);
      if (index + stages < tiles) {
        sync();
        loader.load_tile(index + stages, stage);
      }
      arch::cp_async_commit();
      stage = stage + 1 == stages ? 0 : stage + 1;
    }
    attention.finish();
#pragma unroll
    for (int m_tile = 0; m_tile < kConfig.m_tiles && tiles > kSegmentTiles; ++m_tile) {
      totals[m_tile].add(attention.states[m_tile], attention.acc[m_tile].values, index <= kSegmentTiles);
    }
  } while (index < tiles);

  item.poisoned = __syncthreads_or(loader.is_poisoned());
  Epilogue<kConfig>(call, shared, item, roles, warp).run(attention);
}

}  // namespace heedful::decode
