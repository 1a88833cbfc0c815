// One of the slim MLA kernel's PV warps. Each sums the score slices, repeats the same softmax, and does PV for a
// quarter of the channels.
#pragma once

#include "cuda/sm90/slim_mla/shared.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/segment_totals.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_gemms.cuh"

namespace heedful::sm90::slim_mla {

template <core::DType kType>
class PvWarp {
 public:
  HEEDFUL_DEVICE PvWarp(const Parameters& parameters, const gpu::DecodeCall& call, Shared& shared, int warp)
      : parameters_(parameters), call_(call), problem_(call.problem), shared_(shared), warp_(warp) {}

  HEEDFUL_DEVICE void run() {
    if (is_counter_thread()) shared_.range.start_time = arch::nanoseconds();
    for (ItemQueue::State item_state;; shared_.items.close(item_state)) {
      gpu::DecodeItem* const item = shared_.items.open(item_state);
      if (item == nullptr) return;
      const core::Slice threads{static_cast<int>(threadIdx.x), kAllThreads};
      const int32_t partial = item->split.is_whole() ? 0 : join_split_group(*item);
      gpu::fill_empty_rows(call_, *item, {warp_, kPvWarps});
      const auto scale = tile::ScoreScale::of(problem_, item->work);
      const bool poisoned =
          arch::named_barrier_any(kPvBarrier, kAllThreads, gpu::has_bad_lookups(call_, *item, threads));
      attend(*item, scale);
      finish(*item, partial, poisoned || item->work.poisoned != 0);
    }
  }

 private:
  static constexpr int kAllThreads = kPvWarps * arch::kWarpThreads;
  static constexpr int kChannels = kLatent / kPvWarps;

  static HEEDFUL_DEVICE void sync() { arch::named_barrier_sync(kPvBarrier, kAllThreads); }
  static HEEDFUL_DEVICE bool is_counter_thread() { return threadIdx.x == kAllThreads - 1; }
  HEEDFUL_DEVICE tile::WarpRows rows() const { return gpu::rows_from(call_, 0); }

  // Returns the index of the split's partial.
  HEEDFUL_DEVICE int32_t join_split_group(const gpu::DecodeItem& item) const {
    const plan::SplitGroup split_group = shared_.range.split_group_of(call_, item);
    if (is_counter_thread())
      shared_.own_partials.add(parameters_.counters, call_, {split_group, item.work}, shared_.range.start_time);
    __syncwarp();
    return split_group.partial(split_group.own);
  }

  HEEDFUL_DEVICE void attend(const gpu::DecodeItem& item, const tile::ScoreScale& scale) {
    constexpr int kSegmentTiles = tile::kSegmentKeys / kTileKeys;
    const core::TileRange tiles{arch::uniform(item.tiles.first), arch::uniform(item.tiles.count)};
    tile::SegmentTotals<kChannels / 2> totals;
    int done = 0;
    do {
      attend_to_segment(item.work, scale, {tiles.first + done, min(tiles.count - done, kSegmentTiles)});
      if (tiles.count > kSegmentTiles) totals.add(states_, acc_[0].values, done == 0);
      done += kSegmentTiles;
    } while (done < tiles.count);
  }

  HEEDFUL_DEVICE void attend_to_segment(const core::WorkItem& work, const tile::ScoreScale& scale,
                                        core::TileRange tiles) {
    // Only edge tiles apply the scale's factor.
    const core::TileRange inner = scale.factor == 1.0F ? work.inner : core::TileRange{};
    tile::OnlineSoftmax softmax;
    softmax.reset();
    acc_[0].clear();
#pragma unroll 1
    for (int index = tiles.first; index < tiles.first + tiles.count; ++index) {
      shared_.scores_ready[stage_.index()].wait(stage_.phase());
      Scores scores[1];
      tile::sum_score_slices<kQkWarps>(scores[0],
                                       [&](int qk_warp) { return shared_.score_slices[stage_.index()][qk_warp]; });
      if (!inner.contains(index)) {
        tile::apply_factor(scores[0], scale.factor);
        tile::hide_outside_window(scores[0], rows(), core::first_window_of(work, problem_.rules),
                                  work.tiles.window.at(index, kTileKeys));
      }
      if (softmax.update(scores[0], scale.softmax_scale)) acc_[0].scale_rows(softmax.correction);
      tile::gemm_pv<kType>(acc_, scores, shared_.tiles[stage_.index()], {0, 0, warp_ * kChannels});
      __syncwarp();
      if (arch::lane() == 0) shared_.barriers[stage_.index()].empty.arrive();
      stage_.advance();
    }
    softmax.finish(states_, scale.softmax_scale);
  }

  HEEDFUL_DEVICE void finish(const gpu::DecodeItem& item, int32_t partial, bool poisoned) {
    const core::WorkItem& work = item.work;
    const auto state_of = [&](int row) {
      return core::SoftmaxState{states_[row].row_max, poisoned ? core::kNaN : states_[row].row_sum};
    };
    if (!item.split.is_whole()) {
      return gpu::store_fp16_partial(
          acc_, shared_.acc_absmax, warp_, {0, gpu::count_live_rows(work, call_.schedule.packing)},
          [&](int row) { return call_.partial_row(partial, row); }, state_of, sync);
    }
    float factors[tile::kLaneRows] = {};
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      const tile::Row at = rows().of_lane(work, row);
      if (!at.live) continue;
      const core::RowResult result = tile::finish_row(state_of(row), problem_, work, at);
      if (problem_.lse && warp_ == 0 && tile::quad_lane() == 0) tile::store_lse(result.lse, problem_, work, at);
      factors[row] = result.factor * tile::output_scale(problem_.scales, work);
    }
    __syncwarp();
    tile::store_live_rows(acc_, factors, problem_, work, rows(), warp_ * kChannels, parameters_.output_in_chunks);
  }

  const Parameters& parameters_;
  const gpu::DecodeCall& call_;
  const core::Problem& problem_;
  Shared& shared_;
  const int warp_;
  PipelineState<kStages> stage_;
  core::SoftmaxState states_[tile::kLaneRows];
  tile::Fragment<kChannels> acc_[1];
};

}  // namespace heedful::sm90::slim_mla
