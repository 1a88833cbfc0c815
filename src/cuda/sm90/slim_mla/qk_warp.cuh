// One of the slim MLA kernel's QK warps: QK over a third of the channels, with that third of Q in registers.
#pragma once

#include "cuda/sm90/slim_mla/queries.cuh"
#include "cuda/sm90/slim_mla/shared.cuh"
#include "cuda/tile/operand_a.cuh"
#include "cuda/tile/warp_gemms.cuh"

namespace heedful::sm90::slim_mla {

template <Config kConfig>
class QkWarp {
 public:
  HEEDFUL_DEVICE QkWarp(const gpu::Call& call, Shared<kConfig>& shared, int warp)
      : call_(call), shared_(shared), qk_warp_(warp) {}

  HEEDFUL_DEVICE void run() {
    for (ItemQueueState item_state;; shared_.items.close(item_state)) {
      const core::WorkItem* const item = shared_.items.open(item_state);
      if (item == nullptr) return;
      take_queries(*item);
#pragma unroll 1
      for (int left = arch::uniform(item->tiles.count()); left > 0; --left, stage_.advance()) score();
    }
  }

 private:
  static constexpr core::DType kType = kConfig.type;
  static constexpr int kAllThreads = kQkWarps * arch::kWarpThreads;
  static constexpr int kPanels = Tile::kPanels / kQkWarps;
  static constexpr int kChannels = kPanels * kPanelChannels;

  static HEEDFUL_DEVICE void sync() { arch::named_barrier_sync(kQkBarrier, kAllThreads); }

  HEEDFUL_DEVICE void take_queries(const core::WorkItem& item) {
    const LatentQueries<kChannels, !kConfig.listed> latents(call_, item, qk_warp_ * kChannels);
    const core::Slice threads{static_cast<int>(threadIdx.x) - (kPvWarps * arch::kWarpThreads), kAllThreads};
    gpu::convert_queries<false, !kConfig.listed>([&](int row, int byte) { return shared_.q_rope.at(row, byte); }, kType,
                                                 kType, call_, item, threads);
    __syncwarp();
    sync();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) latents.arrange(queries_[panel][0], panel * kPanelChannels);
    if (qk_warp_ == kQkWarps - 1) {
      auto& [ropes] = queries_[kPanels - 1];
#pragma unroll
      for (int step = 0; step < ropes.kSteps; ++step) {
        tile::load_operand_a<kType, kType>(ropes.steps[step], shared_.q_rope, 0, step);
      }
    }
    sync();  // after this, the next item may overwrite q_rope
  }

  HEEDFUL_DEVICE void score() {
    shared_.barriers[stage_.index()].full.wait(stage_.phase());
    Scores chains[kPanels][1] = {};  // one chain of dependent MMAs for each panel
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const Panel& keys = panel_of(shared_.tiles[stage_.index()], (qk_warp_ * kPanels) + panel);
      tile::gemm_qk<kType, kType, kPanelChannels, 4>(chains[panel], queries_[panel], keys, {});
    }
    auto& [scores] = chains[0];
#pragma unroll
    for (int index = 0; index < tile::kLaneRows * Scores::kPerRow; ++index) {
#pragma unroll
      for (int panel = 1; panel < kPanels; ++panel) scores.values[index] += chains[panel][0].values[index];
    }
    tile::store_score_slice(scores, shared_.score_slices[stage_.index()][qk_warp_]);
    shared_.scores_ready[stage_.index()].arrive();
  }

  const gpu::Call& call_;
  Shared<kConfig>& shared_;
  const int qk_warp_;
  PipelineState<kConfig.stages()> stage_;
  tile::OperandA<kPanelChannels> queries_[kPanels][1];
};

}  // namespace heedful::sm90::slim_mla
