// The slim MLA kernel's softmax warp. It sums the QK warps' slices of each tile's scores, and passes P on.
#pragma once

#include "cuda/sm90/slim_mla/shared.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_gemms.cuh"

namespace heedful::sm90::slim_mla {

template <Config kConfig>
class SoftmaxWarp {
 public:
  HEEDFUL_DEVICE SoftmaxWarp(const gpu::Call& call, Shared<kConfig>& shared) : call_(call), shared_(shared) {}

  HEEDFUL_DEVICE void run() {
    shared_.items.each([&](const core::WorkItem& item) {
      const tile::ScoreScale scale = tile::ScoreScale::of(call_.problem, item);
      const int tiles = arch::uniform(item.tiles.count());
      tile::OnlineSoftmax softmax;
#pragma unroll 1
      for (int index = 0; index < tiles; ++index, stage_.advance()) {
        if (index % kSegmentTiles<kConfig> == 0) softmax.reset();
        Scores scores = take_scores(item, index, scale.factor);
        const bool corrected = softmax.update(scores, scale.softmax_scale);
        auto& notes = shared_.probs[stage_.index()];
        notes.template write<kConfig.type>(scores);
        notes.corrections[arch::lane()] =
            corrected ? float2{softmax.correction[0], softmax.correction[1]} : float2{1, 1};
        if (index + 1 == tiles || (index + 1) % kSegmentTiles<kConfig> == 0)
          softmax.finish(notes.states[arch::lane()], scale.softmax_scale);
        shared_.probs_ready[stage_.index()].arrive();
      }
    });
  }

 private:
  static constexpr int kTileKeys = kConfig.tile_keys();
  using Scores = typename Shared<kConfig>::Scores;

  HEEDFUL_DEVICE Scores take_scores(const core::WorkItem& item, int index, float factor) {
    const tile::WarpRows rows = gpu::rows_from(call_, 0);
    // Only edge tiles apply the scale's factor.
    const bool is_edge = factor != 1.0F || !item.inner.contains(index);
    shared_.scores_ready[stage_.index()].wait(stage_.phase());
    Scores scores;
    tile::sum_score_slices<kQkWarps>(scores,
                                     [&](int qk_warp) { return shared_.score_slices[stage_.index()][qk_warp]; });
    if constexpr (kConfig.listed) {
      sparse::SeenKeys::hide(scores, shared_.lists.at->found.seen(listed_tiles_++).read(rows), factor);
    } else if (is_edge) {
      tile::apply_factor(scores, factor);
      tile::hide_outside_window(scores, rows, item.first_window, item.tiles.window.at(index, kTileKeys));
    }
    return scores;
  }

  const gpu::Call& call_;
  Shared<kConfig>& shared_;
  PipelineState<kConfig.stages()> stage_;
  uint32_t listed_tiles_ = 0;
};

}  // namespace heedful::sm90::slim_mla
