// A scorer warp: QK over half of the channels, whose queries it holds in registers. The two pairs of scorers have a
// slab each, or else take the tiles in turn.
#pragma once

#include "cuda/sm90/slim_mla/queries.cuh"
#include "cuda/sm90/slim_mla/shared.cuh"
#include "cuda/tile/left_operand.cuh"
#include "cuda/tile/warp_products.cuh"

namespace heedful::sm90::slim_mla {

template <Config kConfig>
class Scorer {
 public:
  HEEDFUL_DEVICE Scorer(const gpu::DecodeCall& call, Shared<kConfig>& shared, int warp)
      : call_(call), shared_(shared), pair_(warp / kPairWarps), scorer_(warp % kPairWarps) {}

  HEEDFUL_DEVICE void run() {
    for (ItemRing::Cursor cursor;; shared_.items.close(cursor)) {
      const gpu::DecodeItem* const item = shared_.items.open(cursor);
      if (item == nullptr) return;
      take_queries(item->work);
#pragma unroll 1
      for (int left = arch::uniform(item->tiles.count); left > 0; --left, stage_.advance()) {
        if (kConfig.slabs == kScorerPairs || stage_.slot() % kScorerPairs == pair_) score();
      }
    }
  }

 private:
  static constexpr int kAllThreads = kScorerWarps * arch::kWarpThreads;
  static constexpr int kChannels = kLatent / kPairWarps;
  static constexpr int kRopeShare = kRopeChannels / kPairWarps;
  static constexpr int kPanels = kChannels / kPanelChannels;
  using Panel = arch::SwizzledTile<kTileKeys, 2 * kPanelChannels>;
  static_assert(sizeof(Panel) == Latents::kPanelBytes && kStages % kScorerPairs == 0);

  HEEDFUL_DEVICE int slab() const { return pair_ % kConfig.slabs; }
  static HEEDFUL_DEVICE void sync() { arch::named_barrier_sync(kScorersBarrier, kAllThreads); }

  HEEDFUL_DEVICE void take_queries(const core::WorkItem& item) {
    const LatentQueries<kChannels> latents(call_, item, slab() * kSlabRows, scorer_ * kChannels);
    gpu::load_queries<kConfig.type, false>(
        shared_.q_rope, call_, item,
        {static_cast<int>(threadIdx.x) - (kSummerWarps * arch::kWarpThreads), kAllThreads});
    __syncwarp();
    sync();
#pragma unroll
    for (int step = 0; step < q_rope_[0].kSteps; ++step) {
      tile::load_left_step<kConfig.type, kConfig.type>(q_rope_[0].steps[step], shared_.q_rope, slab() * kSlabRows,
                                                       (scorer_ * q_rope_[0].kSteps) + step);
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) latents.arrange(q_latent_[panel][0], panel * kPanelChannels);
    sync();  // the next item may write the ropes
  }

  HEEDFUL_DEVICE void score() {
    shared_.handovers[stage_.slot()].loaded.wait(stage_.parity());
    Scores chains[2][1] = {};  // of dependent products
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const Panel& keys = reinterpret_cast<const Panel*>(&shared_.latents[stage_.slot()])[(scorer_ * kPanels) + panel];
      tile::multiply_keys<kConfig.type, kConfig.type, kPanelChannels, 4>(chains[panel % 2], q_latent_[panel], keys, {});
    }
    tile::multiply_keys<kConfig.type, kConfig.type, kRopeShare, 2>(chains[0], q_rope_, shared_.ropes[stage_.slot()],
                                                                   {0, 0, scorer_ * kRopeShare});
#pragma unroll
    for (int index = 0; index < tile::kLaneRows * Scores::kPerRow; ++index) {
      chains[0][0].values[index] += chains[1][0].values[index];
    }
    tile::store_share(chains[0][0], shared_.shares[stage_.slot()][slab()][scorer_]);
    shared_.scored[stage_.slot()][slab()].arrive();
  }

  const gpu::DecodeCall& call_;
  Shared<kConfig>& shared_;
  const int pair_;
  const int scorer_;
  RingCursor<kStages> stage_;
  tile::LeftOperand<kPanelChannels> q_latent_[kPanels][1];
  tile::LeftOperand<kRopeShare> q_rope_[1];
};

}  // namespace heedful::sm90::slim_mla
