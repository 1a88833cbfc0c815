// One of the slim MLA kernel's PV warps. Each sums the score slices, repeats the same softmax, and does PV for a
// quarter of the channels.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/sm90/slim_mla/shared.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/segment_totals.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_gemms.cuh"

namespace heedful::sm90::slim_mla {

template <Config kConfig>
class PvWarp {
 public:
  HEEDFUL_DEVICE PvWarp(const gpu::Call& call, Shared<kConfig>& shared, int warp)
      : call_(call), problem_(call_.problem), shared_(shared), warp_(warp) {}

  HEEDFUL_DEVICE void run() {
    for (ItemQueueState item_state;; shared_.items.close(item_state)) {
      core::WorkItem* const item = shared_.items.open(item_state);
      if (item == nullptr) return;
      attend(*item, tile::ScoreScale::of(problem_, *item));
      gpu::store_rows<true, !kConfig.listed>(acc_[0], states_, call_, *item, rows(), warp_ * kChannels);
    }
  }

 private:
  static constexpr core::DType kType = kConfig.type;
  static constexpr int kChannels = kLatent / kPvWarps;

  HEEDFUL_DEVICE tile::WarpRows rows() const { return gpu::rows_from(call_, 0); }

  HEEDFUL_DEVICE void attend(const core::WorkItem& item, const tile::ScoreScale& scale) {
    constexpr int kSegmentTiles = tile::kSegmentKeys / kTileKeys;
    const int tiles = arch::uniform(item.tiles.count());
    tile::SegmentTotals<kChannels / 2> totals;
    int done = 0;
    do {
      attend_to_segment(item, scale, {done, min(tiles - done, kSegmentTiles)});
      if (tiles > kSegmentTiles) totals.add(states_, acc_[0].values, done == 0);
      done += kSegmentTiles;
    } while (done < tiles);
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
      if constexpr (kConfig.listed) {
        tile::apply_factor(scores[0], scale.factor);
        hide_unseen(scores[0]);
      } else if (!inner.contains(index)) {
        tile::apply_factor(scores[0], scale.factor);
        tile::hide_outside_window(scores[0], rows(), work.first_window, work.tiles.window.at(index, kTileKeys));
      }
      if (softmax.update(scores[0], scale.softmax_scale)) acc_[0].scale_rows(softmax.correction);
      tile::gemm_pv<kType>(acc_, scores, shared_.tiles[stage_.index()], {0, 0, warp_ * kChannels});
      __syncwarp();
      if (arch::lane() == 0) shared_.barriers[stage_.index()].empty.arrive();
      stage_.advance();
    }
    softmax.finish(states_, scale.softmax_scale);
  }

  HEEDFUL_DEVICE void hide_unseen(Scores& scores) const {
    const uint8_t* const seen = shared_.lists.at->seen[stage_.index()] + tile::lane_column();
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      scores.each_in_row(row, [&](float& score, int column) { score = seen[column] != 0 ? score : -core::kInfinity; });
    }
  }

  const gpu::Call& call_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  const int warp_;
  PipelineState<kConfig.stages()> stage_;
  core::SoftmaxState states_[tile::kLaneRows];
  tile::Fragment<kChannels> acc_[1];
};

}  // namespace heedful::sm90::slim_mla
