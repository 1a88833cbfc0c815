// The decode kernel of every GPU family, for up to 64 rows at a time. Memory bounds it, so mma.sync keeps up.
//
// A short call's time is one thread's way from its task to its first load, and from its last tile to its store. So the
// four warps have no roles and hand nothing to each other. Two CTAs on an SM hide each other's starts and ends.
#pragma once

#include "cuda/decode/epilogue.cuh"
#include "cuda/decode/launch.hpp"
#include "cuda/decode/loads.cuh"
#include "cuda/tile/segment_totals.cuh"

namespace heedful::decode {

// Waits until at most `pending` groups of copies are under way.
HEEDFUL_DEVICE void wait_for_copies(int pending) {
  static_assert(kMaxStages == 2);
  if (pending == 0) arch::cp_async_wait<0>();
  if (pending == 1) arch::cp_async_wait<1>();
  if (pending == 2) arch::cp_async_wait<2>();
}

template <Config kConfig>
HEEDFUL_DEVICE void attend(const Parameters& parameters, const Shared<kConfig>& shared, core::WorkItem& item,
                           int warp) {
  constexpr int kSegmentTiles = tile::kSegmentKeys / kConfig.tile_keys();
  const gpu::Call& call = parameters.call;
  const int stages = parameters.stages;
  const int tiles = item.tiles.count();
  const auto roles = Roles<kConfig>::of(gpu::count_live_rows(item, call.packing()));
  const int query_rows = core::round_up(roles.live_rows, kConfig.warp_rows());

  Loader<kConfig> loader(call, shared, item, warp);
  tile::prefetch_pages(call.problem.batching, item, loader.tile_at(item, 0),
                       static_cast<int>(threadIdx.x) * kConfig.tile_keys() * 2 / kThreads);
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
      sync();
      attention.add_tile(loader.tile_at(item, index), stage, item.inner.contains(index));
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

// Up to dim 128, two CTAs leave registers for PDL to start the combine kernel beside them.
HEEDFUL_RULE constexpr int max_registers(int target, const Config& config) {
  return target >= 90 && config.dim <= 128 && !config.general() ? 192 : 255;
}

template <int kTarget, DType kType, size_t kIndex>
inline constexpr Config kConfigAt = configs<kTarget, kType>()[kIndex];

// nvcc cannot launch a kernel whose template argument is a struct.
template <int kTarget, DType kType, size_t kIndex>
__global__ void __maxnreg__(max_registers(kTarget, kConfigAt<kTarget, kType, kIndex>))
    kernel(const __grid_constant__ Parameters parameters) {
  constexpr Config kConfig = kConfigAt<kTarget, kType, kIndex>;
  const Shared<kConfig> shared(parameters);
  arch::prefetch_parameters<kThreads>(parameters);
  gpu::wait_for_inputs(parameters.call);
  const int warp = arch::warp();
  // Every thread works out the item for itself, which is quicker than sharing it.
  core::WorkItem item;
  for (auto cursor = gpu::ChainCursor<>::start();;) {
    cursor.template make_next<kConfig.tile_keys()>(item, parameters.call, 1, true);
    if (item.sequence == plan::kNone) break;
    attend<kConfig>(parameters, shared, item, warp);
  }
  gpu::outlast_predecessor();
}

template <int kTarget, DType kType>
std::span<const Instance> instances() {
  static const auto list = gpu::list_instances<Instance, true, configs<kTarget, kType>().size()>(
      []<size_t kIndex>(std::index_sequence<kIndex>) {
        constexpr Config kConfig = kConfigAt<kTarget, kType, kIndex>;
        const auto* const entry = reinterpret_cast<const void*>(kernel<kTarget, kType, kIndex>);
        return Instance{
            kConfig, name_of(kConfig), {entry, kThreads, kConfig.shared_bytes(kConfig.max_rows(), kMaxStages)}};
      });
  return list;
}

}  // namespace heedful::decode
