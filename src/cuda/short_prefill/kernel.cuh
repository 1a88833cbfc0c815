// The prefill kernel for sequences whose keys all fit in shared memory, as in text encoders, small vision transformers
// and cross-attention. Such a call mostly moves queries and outputs.
//
// A CTA takes one item, of one head. It loads the keys once, and each of its warpgroups then runs M tiles past them
// with no barrier. Nothing is pipelined but the next queries' load, since an SM's four warpgroups hide each other's
// waits.
#pragma once

#include "core/lookups.hpp"
#include "cuda/common/items.cuh"
#include "cuda/short_prefill/attention.cuh"
#include "cuda/short_prefill/launch.hpp"
#include "cuda/short_prefill/rows.cuh"

namespace heedful::short_prefill {

using core::DType;

// Every thread works out the item for itself, so the compiler drops the parts that go unused. Returns false if the CTA
// has none.
template <Config kConfig>
HEEDFUL_DEVICE bool take_item(core::WorkItem& item, const gpu::Call& call) {
  // With nothing to read, the item is ready by the time the previous kernel ends.
  if (gpu::items_read_memory(call)) arch::pdl_wait();
  const plan::ItemOrder order = call.planned_queue != nullptr ? call.planned_queue->order : call.queue.order;
  const auto index = static_cast<int32_t>(blockIdx.x);
  const bool exists = index < order.items();
  if (exists) {
    constexpr plan::Rules kRules = kConfig.has_terms ? plan::Rules::kWindow : plan::Rules::kNothing;
    call.tasks.template make_queued_item<kRules, true>(item, call.problem, order.place(index), 1, kConfig.tile_keys);
  }
  arch::pdl_wait();
  arch::pdl_launch_dependents();
  return !gpu::is_void(call) && __all_sync(arch::kAllLanes, exists);
}

// The warpgroups take the tiles in turn.
template <Config kConfig>
HEEDFUL_DEVICE void load_keys(KeyValueTile<kConfig>* tiles, const core::Problem& problem, const core::WorkItem& item,
                              core::Slice warpgroups) {
  using Mover = RowMover<kWarpgroupThreads, kConfig.dim>;
  const core::TiledRange& window = item.tiles.window;
  const int32_t first_key = window.at(warpgroups.index, kConfig.tile_keys).first_key;
  const core::CachePlace first{item.slots.outer, item.slots.start + item.leftpad + first_key};
  Mover keys(problem.k, first, item.kv_head, problem.shape.dim);
  Mover values(problem.v, first, item.kv_head, problem.shape.dim_v);
  const int count = arch::uniform(window.tiles);
#pragma unroll 1
  for (int index = warpgroups.index; index < count; index += warpgroups.count) {
    const int32_t left = window.keys.end - window.at(index, kConfig.tile_keys).first_key;
    keys.load(tiles[index].keys, left);
    values.load(tiles[index].values, left);
    keys.advance(warpgroups.count * kConfig.tile_keys);
    values.advance(warpgroups.count * kConfig.tile_keys);
  }
}

template <Config kConfig>
HEEDFUL_DEVICE void run_cta(const Parameters& parameters) {
  using Mover = RowMover<arch::kWarpThreads, kConfig.dim>;
  const gpu::Call& call = parameters.call;
  const core::Problem& problem = call.problem;
  core::WorkItem item{};
  if (!take_item<kConfig>(item, call)) return;
  const int warp = arch::warp();
  const auto warps = static_cast<int>(blockDim.x / arch::kWarpThreads);
  auto* const tiles = &arch::dynamic_shared<KeyValueTile<kConfig>>();
  load_keys(tiles, problem, item, {warp / arch::kWarpgroupWarps, warps / arch::kWarpgroupWarps});

  // A round is an M tile for each warpgroup. The rounds take two buffers in turn.
  const int round_queries = warps * tile::kWarpRows;
  auto* const buffers = reinterpret_cast<WarpTile<kConfig>*>(tiles + parameters.tiles) + warp;
  const int queries = arch::uniform(min(item.len_q - item.first_query, call.tasks.tiling.block_queries));
  const auto takes_part = [&](int first) { return first / kMTileRows * kMTileRows < queries; };
  int first = warp * tile::kWarpRows;
  const core::CachePlace first_row{item.rows.outer, item.rows.start + item.first_query + first};
  const arch::Reuse reuse = parameters.keeps_output ? arch::Reuse::kNever : arch::Reuse::kLikely;
  Mover q(problem.q, first_row, item.first_head, problem.shape.dim);
  q.load(buffers[0], queries - first, reuse);
  Mover out(problem.out, first_row, item.first_head, problem.shape.dim_v);
  const Attention<kConfig> attention(call, item, tiles);
  arch::cp_async_wait_all();
  if constexpr (kConfig.uses_wgmma) arch::fence_async_proxy();
  __syncthreads();
#pragma unroll 1
  for (int buffer = 0; takes_part(first); first += round_queries, buffer = warps - buffer) {
    q.advance(round_queries);
    if (takes_part(first + round_queries)) q.load(buffers[warps - buffer], queries - first - round_queries, reuse);
    attention.run(buffers[buffer], first, first < queries);
    out.store(buffers[buffer], queries - first);
    out.advance(round_queries);
    arch::cp_async_wait_all();
    __syncwarp();
  }
}

template <int kTarget, DType kType, size_t kIndex>
inline constexpr Config kConfigAt = configs<kTarget, kType>()[kIndex];

inline constexpr int kMaxThreads = kSmWarpgroups * kWarpgroupThreads;

// nvcc cannot launch a kernel whose template argument is a struct.
template <int kTarget, DType kType, size_t kIndex>
__global__ void __launch_bounds__(kMaxThreads, 1) kernel(const __grid_constant__ Parameters parameters) {
  run_cta<kConfigAt<kTarget, kType, kIndex>>(parameters);
}

template <int kTarget, DType kType>
std::span<const Instance> instances() {
  static const auto list = gpu::list_instances<Instance, kType == DType::kBFloat16, configs<kTarget, kType>().size()>(
      []<size_t kIndex>(std::index_sequence<kIndex>) {
        constexpr Config kConfig = kConfigAt<kTarget, kType, kIndex>;
        const auto* const entry = reinterpret_cast<const void*>(kernel<kTarget, kType, kIndex>);
        return Instance{kConfig, name_of(kConfig), {entry, kMaxThreads, UINT32_MAX}};
      });
  return list;
}

}  // namespace heedful::short_prefill
