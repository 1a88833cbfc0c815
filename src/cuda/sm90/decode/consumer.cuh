// The consumer warps. Each runs its own softmax over its team's tiles of an item.
#pragma once

#include "cuda/sm90/decode/finish.cuh"
#include "cuda/sm90/decode/queries.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_products.cuh"

namespace heedful::sm90::decode {

using core::DType;

template <Config kConfig>
class Consumer {
 public:
  HEEDFUL_DEVICE Consumer(const Parameters& parameters, Shared<kConfig>& shared, int warp)
      : parameters_(parameters), problem_(parameters.call.problem), shared_(shared), warp_(warp) {}

  HEEDFUL_DEVICE void run() {
    const gpu::DecodeCall& call = parameters_.call;
    const core::Share threads{consumer_thread(), kConsumerThreads};
    for (ItemRing::Cursor cursor;; shared_.items.close(cursor)) {
      const gpu::DecodeItem* const item = shared_.items.open(cursor);
      if (item == nullptr) return;
      const auto teams = Teams<kConfig>::of(item->work, call.cut.packing);
      load_queries<kConfig>(shared_.q, call, item->work);
      const bool spoiled = sync_consumers(gpu::has_bad_lookups(call, *item, threads));
      Finisher<kConfig> finisher(parameters_, shared_, *item, teams, warp_);
      attend(*item, teams);
      finisher.finish(spoiled);
    }
  }

 private:
  static constexpr int kTileKeys = kConfig.tile_keys();

  // Calls body<the cache's type>().
  template <class Body>
  HEEDFUL_DEVICE void with_cache_type(Body body) const {
    if constexpr (kConfig.fp8_cache) {
      arch::with_fp8_type(problem_.k.dtype, body);
    } else {
      body.template operator()<kConfig.type>();
    }
  }

  // Among the warps that share a slab's channels, in the same order in each. Tiles take the two buffers in turn, so one
  // barrier is enough.
  HEEDFUL_DEVICE void add_up_shares(tile::Fragment<kTileKeys>& scores, int buffer) const {
    constexpr int kWarps = kConfig.channel_warps();
    constexpr int kChunks = sizeof(scores) / sizeof(float4);
    const auto chunk_of = [&](int warp, int chunk) -> float4& {
      return reinterpret_cast<float4*>(
          shared_.results[warp])[(((buffer * kChunks) + chunk) * arch::kWarpThreads) + arch::lane()];
    };
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const float* const own = scores.values + (4 * chunk);
      chunk_of(warp_, chunk) = {own[0], own[1], own[2], own[3]};
    }
    sync_channel_warps();
    scores.clear();
#pragma unroll
    for (int index = 0; index < kWarps * kChunks; ++index) {
      const float4 share = chunk_of((warp_ / kWarps * kWarps) + (index / kChunks), index % kChunks);
      float* const sums = scores.values + (4 * (index % kChunks));
      sums[0] += share.x;
      sums[1] += share.y;
      sums[2] += share.z;
      sums[3] += share.w;
    }
  }

  // Barriers 0 and 1 are the block's and the consumers'.
  HEEDFUL_DEVICE void sync_channel_warps() const {
    arch::named_barrier_sync(2 + (warp_ / kConfig.channel_warps()), kConfig.channel_warps() * arch::kWarpThreads);
  }

  // Leaves this warp's result in shared memory.
  HEEDFUL_DEVICE void attend(const gpu::DecodeItem& item, const Teams<kConfig>& teams) {
    const core::WorkItem& work = item.work;
    const tile::WarpRows rows = gpu::rows_from(parameters_.call, teams.first_row_of(warp_));
    const int first_channel = teams.first_channel_of(warp_);
    const auto scale = tile::ScoreScale::of(problem_, work);
    tile::Alibi alibi;
    alibi.load(problem_.scoring.alibi_slopes, work, rows);
    const core::TileRange tiles = item.tiles;
    tile::OnlineSoftmax softmax;
    tile::Fragment<kConfig.warp_channels()> out;
    softmax.reset();
    out.clear();

    // The teams' count divides the stages', so a warp never waits on a stage whose last lap is another warp's.
    for (int step = teams.team_of(warp_); step < tiles.count; step += teams.count()) {
      const auto cursor = first_stage_.advanced(step);
      const core::KeyTile keys = work.tiles.at(tiles.first + step, kTileKeys);
      Handover& handover = shared_.tile_handover[cursor.slot()];
      handover.loaded.wait(cursor.parity());
      if (rows.first_row < teams.live_rows) {
        tile::Fragment<kTileKeys> scores;
        with_cache_type([&]<DType kCache>() {
          tile::multiply_keys<kConfig.type, kCache, kConfig.warp_channels()>(scores, shared_.q, rows.first_row,
                                                                             shared_.k[cursor.slot()], first_channel);
        });
        if constexpr (kConfig.channel_warps() > 1) add_up_shares(scores, (step & teams.count()) != 0 ? 1 : 0);
        tile::apply_score_terms(scores, scale, alibi, problem_.scoring, rows, work, keys);
        if (!work.inner.contains(tiles.first + step)) tile::hide_invisible(scores, rows, work, keys);
        if (softmax.update(scores, scale.unit) && step >= teams.count()) out.scale_rows(softmax.correction);
        with_cache_type([&]<DType kCache>() {
          tile::multiply_values<kCache>(out, scores, shared_.v[cursor.slot()], first_channel);
        });
      }
      __syncwarp();
      if (arch::lane() == 0) handover.consumed.arrive(teams.count());
    }
    first_stage_ = first_stage_.advanced(tiles.count);

    softmax.finish();
    if constexpr (kConfig.channel_warps() > 1) sync_channel_warps();  // the last shares have been read
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      if (rows.first_row + tile::row_in_warp(row) >= teams.live_rows) continue;
      auto& result = shared_.results[warp_][tile::row_in_warp(row)];
      if (tile::quad_lane() == 0) result.state = softmax.state(row, scale.unit);
      tile::store_sums<kConfig.fp8_cache>(result.sums, out, row);
    }
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  const int warp_;
  RingCursor<kConfig.stages()> first_stage_;  // of the current item
};

}  // namespace heedful::sm90::decode
