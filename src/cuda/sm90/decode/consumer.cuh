// The decode kernel's consumer warps. Each runs QK, its own online softmax and PV over its team's tiles (teams.cuh).
#pragma once

#include "cuda/common/queries.cuh"
#include "cuda/sm90/decode/epilogue.cuh"
#include "cuda/sm90/decode/new_keys.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/segment_totals.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_gemms.cuh"

namespace heedful::sm90::decode {

using core::DType;

template <Config kConfig>
class Consumer {
 public:
  HEEDFUL_DEVICE Consumer(const Parameters& parameters, Shared<kConfig>& shared, int warp)
      : parameters_(parameters), problem_(parameters.call.problem), shared_(shared), warp_(warp) {}

  HEEDFUL_DEVICE void run() {
    const gpu::DecodeCall& call = parameters_.call;
    const core::Slice threads{consumer_thread(), kConsumerThreads};
    if (is_counter_thread()) shared_.range.start_time = arch::nanoseconds();
    for (ItemQueue::State item_state;; shared_.items.close(item_state)) {
      const gpu::DecodeItem* const item = shared_.items.open(item_state);
      if (item == nullptr) return;
      const auto teams = Teams<kConfig>::of(item->work, call.schedule);
      gpu::load_queries<kConfig.type, kConfig.fp8_cache>(shared_.q, call, item->work, threads);
      if constexpr (kConfig.appends()) append_own_keys<kTileKeys>(problem_, *item);
      const bool poisoned = sync_consumers(gpu::has_bad_lookups(call, *item, threads));
      if (kConfig.appends() && threads.index == 0) shared_.appended[item_state.index()].arrive();
      Epilogue<kConfig> epilogue(parameters_, shared_, *item, teams, warp_);
      attend(*item, teams);
      epilogue.finish(poisoned);
    }
  }

 private:
  static constexpr int kTileKeys = kConfig.tile_keys();

  template <class Body>
  HEEDFUL_DEVICE void with_cache_type(Body body) const {
    tile::with_cache_type<kConfig.type, kConfig.fp8_cache>(problem_.k.dtype, body);
  }

  // Adds up the scores of the warps that divide the channels. Tiles alternate between two buffers, so one barrier for
  // each tile is enough.
  HEEDFUL_DEVICE void reduce_score_slices(tile::Fragment<kTileKeys>& scores, int buffer) const {
    constexpr int kWarps = kConfig.channel_warps();
    const auto buffer_of = [&](int slice) {
      return reinterpret_cast<float*>(shared_.results[(warp_ / kWarps * kWarps) + slice]) +
             (buffer * kMTileRows * kTileKeys);
    };
    tile::reduce_score_slices<kWarps>(scores, warp_ % kWarps, buffer_of, [&] { sync_channel_warps(); });
  }

  // Named barriers 0 and 1 are taken by the whole CTA and by all consumers.
  HEEDFUL_DEVICE void sync_channel_warps() const {
    arch::named_barrier_sync(2 + (warp_ / kConfig.channel_warps()), kConfig.channel_warps() * arch::kWarpThreads);
  }

  // Leaves this warp's result in shared memory.
  HEEDFUL_DEVICE void attend(const gpu::DecodeItem& item, const Teams<kConfig>& teams) {
    const core::WorkItem& work = item.work;
    const int kv_head = teams.kv_head_of(warp_);
    const int first_row = teams.first_row_of(warp_);
    const tile::WarpRows rows = gpu::rows_from(parameters_.call, (kv_head * teams.head_rows) + first_row);
    const tile::WarpOrigin origin{rows.first_row, 0, teams.first_channel_of(warp_)};
    const auto scale = tile::ScoreScale::of(problem_, work, kv_head);
    tile::Alibi alibi;
    alibi.load(problem_.scoring.alibi_slopes, work, rows);
    const int first_tile = item.tiles.first;
    const int steps = item.tiles.count << teams.log_kv_heads;
    tile::OnlineSoftmax softmax;
    tile::Fragment<kConfig.warp_channels()> acc[1];
    auto& [out] = acc;

    // The team count divides the stage count, so a warp sees every phase of the stages that it waits on.
    const auto add_tile = [&](int step) {
      const auto stage = first_stage_.advanced(step);
      const int index = first_tile + (step >> teams.log_kv_heads);
      const core::KeyTile keys = work.tiles.at(index, kTileKeys);
      StageBarriers& barriers = shared_.tile_barriers[stage.index()];
      barriers.full.wait(stage.phase());
      if (first_row < teams.head_rows) {
        tile::Fragment<kTileKeys> m_tiles[1];
        auto& [scores] = m_tiles;
        scores.clear();
        with_cache_type([&]<DType kCache>() {
          // Warps run this code at different times, so it has to fit the instruction cache.
          constexpr int kUnroll = kConfig.fp8_cache ? 1 : 4;
          tile::gemm_qk<kConfig.type, kCache, kConfig.warp_channels(), kUnroll>(m_tiles, shared_.q,
                                                                                shared_.k[stage.index()], origin);
        });
        if constexpr (kConfig.channel_warps() > 1) reduce_score_slices(scores, (step & teams.count()) != 0 ? 1 : 0);
        tile::apply_score_terms(scores, scale, alibi, problem_.scoring, rows, work, keys);
        if (!work.inner.contains(index)) tile::hide_invisible(scores, rows, work, keys);
        if (softmax.update(scores, scale.softmax_scale) && step >= teams.count()) out.scale_rows(softmax.correction);
        with_cache_type([&]<DType kCache>() { tile::gemm_pv<kCache>(acc, m_tiles, shared_.v[stage.index()], origin); });
      }
      __syncwarp();
      if (arrives_for_warp()) barriers.empty.arrive(teams.count());
    };
    const int segment_steps = tile::kSegmentKeys / kTileKeys * teams.count();
    tile::SegmentTotals<kConfig.warp_channels() / 2> totals;
    core::SoftmaxState states[tile::kLaneRows];
    int step = teams.team_of(warp_);
    do {
      const bool is_first = step < segment_steps;
      softmax.reset();
      out.clear();
      for (const int end = min(steps, step + segment_steps); step < end; step += teams.count()) add_tile(step);
      softmax.finish(states, scale.softmax_scale);
      if (steps > segment_steps) totals.add(states, out.values, is_first);
    } while (step < steps);
    first_stage_ = first_stage_.advanced(steps);

    if constexpr (kConfig.channel_warps() > 1) sync_channel_warps();  // the last score slices have been read
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      if (first_row + tile::row_in_warp(row) >= teams.head_rows) continue;
      auto& result = shared_.results[warp_][tile::row_in_warp(row)];
      if (tile::quad_lane() == 0) result.state = states[row];
      tile::store_acc<kConfig.fp8_cache>(result.acc, out, row);
    }
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  const int warp_;
  PipelineState<kConfig.stages()> first_stage_;  // the current item's first stage
};

}  // namespace heedful::sm90::decode
