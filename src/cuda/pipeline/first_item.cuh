// How a decode kernel's CTA finds its first item, with a speculative prefetch.
//
// Under PDL a CTA may start while the kernel ahead still runs, and that kernel may yet write any input. So the CTA
// speculates that the lengths are final: it makes its item from them and has L2 fetch the first keys, which keeps
// memory busy between the two kernels. After the PDL wait it reads the lengths again, and starts over if one has
// changed.
#pragma once

#include "cuda/pipeline/item_queue.cuh"

namespace heedful::inline pipeline {

HEEDFUL_DEVICE void prefetch_channels(const core::HeadTensor& tensor, core::CachePlace place, int32_t head,
                                      int32_t dim) {
  tile::prefetch_row(tensor, place, head, {0, dim * core::element_bytes(tensor.dtype)});
}

// Prefetches the query of the item's row `index` into L2, if that row has one.
HEEDFUL_DEVICE void prefetch_query(const gpu::DecodeCall& call, const core::WorkItem& work, int index) {
  if (index >= gpu::count_live_rows(work, call.schedule.packing)) return;
  const core::Problem& problem = call.problem;
  const tile::Row row = gpu::rows_from(call, 0).at(work, index);
  const core::CachePlace place{work.rows.outer, row.out_token};
  if (problem.q_latent) prefetch_channels(problem.q_latent, place, row.head, problem.shape.dim_v);
  prefetch_channels(problem.q, place, row.head, problem.shape.dim);
}

// Each thread prefetches one row of the queries, and one key and value of one KV head. The page table may still change
// too, so the producers read it afresh.
template <int kWarps, int kTileKeys>
HEEDFUL_DEVICE void prefetch_item(const gpu::DecodeCall& call, const gpu::DecodeItem& item) {
  const core::Problem& problem = call.problem;
  const core::Shape& shape = problem.shape;
  const core::WorkItem& work = item.work;
  if (work.sequence == gpu::DecodeItem::kNoMore) return;
  const int index = (arch::lane() * kWarps) + static_cast<int>(threadIdx.x / arch::kWarpThreads);
  prefetch_query(call, work, index);
  const core::KeyTile keys = work.tiles.at(item.tiles.first, kTileKeys);
  const auto [key, kv_head] = gpu::Step::of(call.schedule, work, index);
  const bool is_wanted =
      index * (shape.dim + shape.dim_v) * core::element_bytes(problem.v.dtype) < call.speculative_bytes &&
      key / kTileKeys < item.tiles.count && keys.holds(key);
  // Of the head groups that share a KV head, only the first prefetches it.
  if (!is_wanted || item.head_group > work.kv_head * call.schedule.head_groups_per_kv_head) return;
  const core::CachePlace place = plan::locate_key(problem.batching, work, keys.first_key + key, false);
  if (core::check_page(problem.batching, work.sequence, place.outer)) return;
  prefetch_channels(problem.v, place, kv_head, shape.dim_v);
  prefetch_channels(problem.k, place, kv_head, shape.dim);
}

// Speculation needs a thread for each sequence. No length is then read twice, so the prefetch stays within the tensors
// however the lengths change.
template <int kWarps>
HEEDFUL_DEVICE bool speculates_first_item(const gpu::DecodeCall& call) {
  return call.speculative_bytes != 0 && call.problem.batching.batch < kWarps * arch::kWarpThreads;
}

// The CTA's first kWarps warps call this. It sets `shared.range` and `shared.walk`, and one thread calls
// make_item(item) to take the first item from those. When the CTA speculates, all its calling threads also call
// prefetch(item).
template <int kWarps, int kTileKeys, class Shared, class MakeItem, class Prefetch>
HEEDFUL_DEVICE void publish_first_item(const gpu::DecodeCall& call, Shared& shared, void* scratch, MakeItem make_item,
                                       Prefetch prefetch) {
  const core::Batching& batching = call.problem.batching;
  gpu::DecodeItem& item = shared.items.items[0];
  const bool makes_item = threadIdx.x == (kWarps - 1) * arch::kWarpThreads;  // meanwhile the producers get ready
  bool speculates = speculates_first_item<kWarps>(call);
  if (!speculates && call.predecessor == gpu::Predecessor::kUnknown) arch::pdl_wait();
#pragma unroll 1
  for (;; speculates = false) {
    const core::Sequence own = shared.range.template find<kWarps, kTileKeys>(call, scratch);
    if (makes_item) {
      shared.walk = gpu::RangeWalk::along(shared.range);
      make_item(item);
    }
    if (!speculates) break;
    arch::sync_first_warps<kWarps>();
    prefetch(item);
    arch::pdl_wait();
    const bool is_stale = batching.seqlens_k && threadIdx.x < batching.batch &&
                          (own.fault || batching.seqlens_k[threadIdx.x] != own.used_slots);
    if (!arch::named_barrier_any(0, kWarps * arch::kWarpThreads, is_stale)) break;
  }
  if (makes_item) shared.items.barriers[0].full.arrive();
  __syncwarp();
}

template <int kWarps, int kTileKeys, class Shared, class MakeItem>
HEEDFUL_DEVICE void publish_first_item(const gpu::DecodeCall& call, Shared& shared, void* scratch, MakeItem make_item) {
  publish_first_item<kWarps, kTileKeys>(call, shared, scratch, make_item, [&](const gpu::DecodeItem& item) {
    prefetch_item<kWarps, kTileKeys>(call, item);
  });
}

}  // namespace heedful::inline pipeline
