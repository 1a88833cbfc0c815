// The prefill kernel of GPUs without wgmma. There is no warp specialisation: a CTA's four warps load and compute one
// item together, and the persistent CTAs of an SM hide each other's waits.
#pragma once

#include "cuda/sm80/attention.cuh"
#include "cuda/sm80/loads.cuh"

namespace heedful::sm80 {

// One lane makes an item of the queue. Returns false past the last.
template <Config kConfig>
HEEDFUL_DEVICE bool make_item(core::WorkItem& work, const gpu::Call& call, const gpu::QueueCursor& cursor,
                              int32_t index) {
  work.sequence = plan::kNone;
  if (index >= cursor.items()) return false;
  constexpr plan::Rules kRules = kConfig.general ? plan::Rules::kAll : plan::Rules::kWindow;
  call.tasks.template make_queued_item<kRules, !kConfig.sparse>(work, call.problem, cursor.queue.order.place(index), 1,
                                                                kConfig.tile_keys);
  return true;
}

// One lane adds the rest.
template <Config kConfig>
HEEDFUL_DEVICE void describe(Item& item, const Parameters& parameters) {
  const core::Problem& problem = parameters.call.problem;
  const core::WorkItem& work = item.work;
  item.scale = tile::ScoreScale::of(problem, work);
  item.has_terms = kConfig.general || item.scale.factor != 1.0F;
  if constexpr (kConfig.halves_last_tile()) {
    const core::TiledRange& window = work.tiles.window;
    const bool ends_early =
        window.tiles <= tile::kSegmentKeys / kConfig.tile_keys &&
        window.keys.end - window.origin <= (window.tiles * kConfig.tile_keys) - (kConfig.tile_keys / 2);
    item.whole_tiles = window.tiles - (ends_early ? 1 : 0);
  }
  const auto suits_pages = [&](const core::TiledRange& range) {
    return problem.batching.page_size == 0 || range.tiles == 0 ||
           (work.leftpad + range.origin) % kConfig.run_rows() == 0;
  };
  item.has_runs = parameters.rows_evenly_spaced && suits_pages(work.tiles.window) && suits_pages(work.tiles.sinks);
}

// A whole warp reads the item's ranges and squares.
template <Config kConfig>
HEEDFUL_DEVICE void describe_visited(gpu::WithSquares<Item>& item, const Parameters& parameters) {
  __syncwarp();
  if (item.work.sequence == plan::kNone) return;
  gpu::VisitedTiles::narrow_item<kConfig.tile_keys>(parameters, item);
  if (arch::lane() == 0) describe<kConfig>(item, parameters);
}

// Makes the CTA's next item the current one. Returns false after the last.
template <Config kConfig>
HEEDFUL_DEVICE bool take_item(const Parameters& parameters, Shared<kConfig>& shared) {
  constexpr int kItems = Shared<kConfig>::kItems;
  const int32_t round = shared.rounds;
  const gpu::QueueCursor& cursor = shared.cursor;
  const auto lane = static_cast<int32_t>(threadIdx.x);
  if (lane < (cursor.deals_ahead() ? (round % kItems == 0 ? kItems : 0) : 1)) {
    const int32_t index = round != 0 && cursor.draws()
                              ? cursor.draw(parameters.call)
                              : cursor.queue.dealt(static_cast<int32_t>(blockIdx.x), round + lane);
    Item& item = shared.next[(round + lane) % kItems];
    if (make_item<kConfig>(item.work, parameters.call, cursor, index) && !kConfig.sparse) {
      describe<kConfig>(item, parameters);
    }
  }
  if constexpr (kConfig.sparse) {
    if (arch::warp() == 0) describe_visited<kConfig>(shared.next[0], parameters);
  }
  __syncthreads();
  // The main loop has no register for an item's address, so the item moves to a fixed one.
  static_assert(sizeof(shared.item) / sizeof(int32_t) <= kThreads);
  if (threadIdx.x < sizeof(shared.item) / sizeof(int32_t)) {
    __builtin_memcpy(reinterpret_cast<int32_t*>(&shared.item) + lane,
                     reinterpret_cast<int32_t*>(&shared.next[round % kItems]) + lane, sizeof(int32_t));
  }
  if (lane == 0) shared.rounds = round + 1;
  __syncthreads();
  return shared.item.work.sequence != plan::kNone;
}

// Asks L2 for an item's queries and its first keys and values. A thread takes a row of each.
template <Config kConfig>
HEEDFUL_DEVICE void prefetch_start(const gpu::Call& call, const core::WorkItem& item) {
  if (item.sequence == plan::kNone) return;
  const core::Problem& problem = call.problem;
  const auto own = static_cast<int>(arch::per_lane(threadIdx.x));  // What derives from it stays out of the main loop.
  const auto prefetch = [&](const core::HeadTensor& tensor, core::CachePlace place, int32_t head, int32_t dim) {
    tile::prefetch_row(tensor, place, head, {0, dim * core::element_bytes(tensor.dtype)});
  };
  const tile::Row row = gpu::rows_from(call, 0).at(item, own);
  if (row.live) prefetch(problem.q, {item.rows.outer, row.out_token}, row.head, problem.shape.dim);
  const core::KeyTile keys = item.tiles.at(0, kConfig.tile_keys);
  if (problem.batching.page_size != 0 || plan::reads_key_copy(problem) || !keys.holds(own)) return;
  const core::CachePlace place = plan::locate_key(problem.batching, item, keys.first_key + own, false);
  prefetch(problem.k, place, item.kv_head, problem.shape.dim);
  prefetch(problem.v, place, item.kv_head, problem.shape.dim_v);
}

// The kernel is compute-bound, so one stage is enough: V loads during QK, and the next K during the softmax and PV.
template <Config kConfig>
HEEDFUL_DEVICE void attend(const Parameters& parameters, Shared<kConfig>& shared) {
  const gpu::Call& call = parameters.call;
  const core::WorkItem& work = shared.item.work;
  const int held_tiles = work.tiles.count();
  // A plain kernel has no register for the count, so it reads that anew at each use.
  const int& tiles = kConfig.general ? held_tiles : work.tiles.window.tiles;
  TileLoader<kConfig> loader(parameters, shared);
  load_queries(call, shared, arch::warp());
  loader.template start<true>(0);
  if (shared.rounds == 1 && threadIdx.x == 0) shared.cursor.join(call);
  __syncwarp();
  Attention<kConfig> attention(parameters, shared);
  if constexpr (kConfig.held > 0) {
    arch::cp_async_wait_all();
    __syncthreads();
    attention.hold_queries();
  }
  attention.run_mainloop(tiles, [&]<int kKeys>(int index) {
    tile::Fragment<kKeys> scores[kConfig.m_tiles];
    loader.template finish<true>(index);
    loader.template start<false>(index);
    attention.gemm_qk(scores);
    loader.template finish<false>(index);
    if (kKeys == kConfig.tile_keys && index + 1 < tiles) loader.template start<true>(index + 1);
    attention.softmax_and_pv(scores, index);
  });
  // A prefetch that came earlier might leave L2 again before its use.
  if (shared.cursor.deals_ahead() && shared.rounds % Shared<kConfig>::kItems != 0) {
    prefetch_start<kConfig>(call, shared.next[shared.rounds % Shared<kConfig>::kItems].work);
  }
  __syncwarp();
  attention.store();
}

template <Config kConfig>
HEEDFUL_DEVICE void run_cta(const Parameters& parameters) {
  auto& shared = arch::dynamic_shared<Shared<kConfig>>();
  const bool is_void = gpu::is_void(parameters.call);
  if (threadIdx.x == 0) {
    shared.cursor.template read<kConfig.sparse>(parameters.call);
    shared.rounds = 0;
    // An early return would cost the widest tiles a register on Blackwell.
    if (is_void) shared.cursor.queue.order = {};
  }
  gpu::prefetch_first_tasks(parameters.call, static_cast<int>(threadIdx.x));
  __syncthreads();
  while (take_item(parameters, shared)) attend(parameters, shared);
}

template <Generation kGeneration, core::DType kType, size_t kIndex>
inline constexpr Config kConfigAt = configs<kGeneration>(kType)[kIndex];

// nvcc cannot launch a kernel whose template argument is a struct.
template <Generation kGeneration, core::DType kType, size_t kIndex>
__global__ void __launch_bounds__(kThreads, kConfigAt<kGeneration, kType, kIndex>.ctas) kernel(
    const __grid_constant__ sparse::ParametersOf<Parameters, kConfigAt<kGeneration, kType, kIndex>.sparse> parameters) {
  run_cta<kConfigAt<kGeneration, kType, kIndex>>(parameters);
}

template <Generation kGeneration, core::DType kType>
std::span<const Instance> instances() {
  constexpr bool kSampled = kGeneration == Generation::kTuring || kType == core::DType::kBFloat16;
  static const auto list = gpu::list_instances<Instance, kSampled, configs<kGeneration>(kType).size()>(
      []<size_t kIndex>(std::index_sequence<kIndex>) {
        constexpr Config kConfig = kConfigAt<kGeneration, kType, kIndex>;
        const auto* const entry = reinterpret_cast<const void*>(kernel<kGeneration, kType, kIndex>);
        return Instance{kConfig, name_of(kConfig), {entry, kThreads, sizeof(Shared<kConfig>)}};
      });
  return list;
}

}  // namespace heedful::sm80
