// The kernel's two software pipelines, which overlap the loads of an item's tiles with their use.
#pragma once

#include "cuda/common/shared_counter.cuh"
#include "cuda/sm80/attention.cuh"
#include "cuda/sm80/loads.cuh"

namespace heedful::sm80 {

// Prefill is compute-bound, so one stage is enough: V loads during QK, and the next K during the softmax and PV.
template <Config kConfig>
HEEDFUL_DEVICE void attend_alternating(Attention<kConfig>& attention, const Parameters& parameters,
                                       Shared<kConfig>& shared, int warp) {
  const core::TileRange tiles = shared.item.tiles;
  PromptProducer<kConfig> producer(parameters, shared, warp);
  const int end = tiles.first + tiles.count;
  // Each iteration starts to load the next K, so one iteration comes before the first tile.
  attention.run_mainloop(tiles, 1, [&](int index) {
    const bool computes = index >= tiles.first;
    typename Attention<kConfig>::MTileScores scores;
    if (computes) {
      producer.template finish<true>(index);
      producer.template start<false>(index);
      attention.gemm_qk(scores, 0);
      producer.template finish<false>(index);
    }
    if (index + 1 < end) producer.template start<true>(index + 1);
    if (computes) {
      attention.softmax_and_pv(scores, 0, index, shared.item.work.inner.contains(index));
    } else if constexpr (kConfig.held > 0) {
      arch::cp_async_wait_all();
      __syncthreads();
      attention.load_query_registers();
    }
  });
}

// Decode and MLA are memory-bound, so each stage is refilled as soon as it has been used.
template <Config kConfig>
HEEDFUL_DEVICE void attend_multistage(Attention<kConfig>& attention, const Parameters& parameters,
                                      Shared<kConfig>& shared, int warp) {
  const gpu::DecodeCall& call = parameters.call;
  const core::Problem& problem = call.problem;
  const core::WorkItem& work = shared.item.work;
  const core::TileRange tiles = shared.item.tiles;
  const int stages = kConfig.max_stages() == 1 ? 1 : parameters.stages;
  static_assert(kMaxStages == 2);
  const int end = tiles.first + tiles.count;
  // A warp that has all of its keys' channels uses only what it loads itself, so it need not wait for the others.
  const auto sync = [] { kConfig.channel_warps() == 1 ? __syncwarp() : __syncthreads(); };
  int stage = 0;
  attention.run_mainloop(tiles, stages, [&](int index) {
    if (index >= tiles.first) {
      stages == 1 ? arch::cp_async_wait<0>() : arch::cp_async_wait<kMaxStages - 1>();
      index == tiles.first ? __syncthreads() : sync();  // the first tile also waits for the queries
      typename Attention<kConfig>::MTileScores scores;
      attention.gemm_qk(scores, stage);
      attention.softmax_and_pv(scores, stage, index, work.inner.contains(index));
      sync();
    }
    if (const int next = index + stages; next < end) {
      const WarpGather<kConfig> values(call, shared.item, next, warp, false);
      const auto keys =
          plan::reads_key_copy(problem) ? WarpGather<kConfig>(call, shared.item, next, warp, true) : values;
      keys.copy(shared.keys(stage), problem.k, work.kv_head, problem.shape.dim);
      values.copy(shared.values(stage), problem.v, work.kv_head, problem.shape.dim_v);
      tile::prefetch_pages(problem.batching, work, work.tiles.at(next, kConfig.tile_keys()),
                           kConfig.tile_keys() + (static_cast<int>(threadIdx.x) % kConfig.tile_keys()));
    }
    arch::cp_async_commit();
    // The CTA joins its split group's counter while its first tiles are in flight, which hides the latency.
    if (!lists_partials(kConfig.role) && index + 1 == tiles.first && !shared.item.split.is_whole() &&
        is_counter_thread()) {
      parameters.counters[shared.split_group.counter].join(shared.split_group.splits, shared.range.start_time);
    }
    stage = stage + 1 == stages ? 0 : stage + 1;
  });
}

}  // namespace heedful::sm80
