// A scorer warp: QK over a third of the channels, whose queries it holds in registers.
#pragma once

#include "cuda/sm90/slim_mla/queries.cuh"
#include "cuda/sm90/slim_mla/shared.cuh"
#include "cuda/tile/left_operand.cuh"
#include "cuda/tile/warp_products.cuh"

namespace heedful::sm90::slim_mla {

template <core::DType kType>
class Scorer {
 public:
  HEEDFUL_DEVICE Scorer(const gpu::DecodeCall& call, Shared& shared, int warp)
      : call_(call), shared_(shared), scorer_(warp) {}

  HEEDFUL_DEVICE void run() {
    for (ItemRing::Cursor cursor;; shared_.items.close(cursor)) {
      const gpu::DecodeItem* const item = shared_.items.open(cursor);
      if (item == nullptr) return;
      take_queries(item->work);
#pragma unroll 1
      for (int left = arch::uniform(item->tiles.count); left > 0; --left, stage_.advance()) score();
    }
  }

 private:
  static constexpr int kAllThreads = kScorerWarps * arch::kWarpThreads;
  static constexpr int kPanels = Tile::kPanels / kScorerWarps;
  static constexpr int kChannels = kPanels * kPanelChannels;

  static HEEDFUL_DEVICE void sync() { arch::named_barrier_sync(kScorersBarrier, kAllThreads); }

  HEEDFUL_DEVICE void take_queries(const core::WorkItem& item) {
    const LatentQueries<kChannels> latents(call_, item, scorer_ * kChannels);
    const core::Share threads{static_cast<int>(threadIdx.x) - (kSummerWarps * arch::kWarpThreads), kAllThreads};
    gpu::load_queries<kType, false>(shared_.q_rope, call_, item, threads);
    __syncwarp();
    sync();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) latents.arrange(queries_[panel][0], panel * kPanelChannels);
    if (scorer_ == kScorerWarps - 1) {
      auto& [ropes] = queries_[kPanels - 1];
#pragma unroll
      for (int step = 0; step < ropes.kSteps; ++step) {
        tile::load_left_step<kType, kType>(ropes.steps[step], shared_.q_rope, 0, step);
      }
    }
    sync();  // the next item may write the ropes
  }

  HEEDFUL_DEVICE void score() {
    shared_.handovers[stage_.slot()].loaded.wait(stage_.parity());
    Scores chains[kPanels][1] = {};  // of dependent products
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const Panel& keys = panel_of(shared_.tiles[stage_.slot()], (scorer_ * kPanels) + panel);
      tile::multiply_keys<kType, kType, kPanelChannels, 4>(chains[panel], queries_[panel], keys, {});
    }
    auto& [scores] = chains[0];
#pragma unroll
    for (int index = 0; index < tile::kLaneRows * Scores::kPerRow; ++index) {
#pragma unroll
      for (int panel = 1; panel < kPanels; ++panel) scores.values[index] += chains[panel][0].values[index];
    }
    tile::store_share(scores, shared_.shares[stage_.slot()][scorer_]);
    shared_.scored[stage_.slot()].arrive();
  }

  const gpu::DecodeCall& call_;
  Shared& shared_;
  const int scorer_;
  RingCursor<kStages> stage_;
  tile::LeftOperand<kPanelChannels> queries_[kPanels][1];
};

}  // namespace heedful::sm90::slim_mla
