// One of the slim MLA kernel's QK warps: QK over a third of the channels, with that third of Q in registers.
#pragma once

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
    shared_.items.each([&](const core::WorkItem& item) {
      take_queries(item);
#pragma unroll 1
      for (int left = arch::uniform(item.tiles.count()); left > 0; --left, stage_.advance()) score();
    });
  }

 private:
  static constexpr core::DType kType = kConfig.type;
  static constexpr int kPanels = (kLatentPanels + 1) / kQkWarps;
  using Scores = typename Shared<kConfig>::Scores;
  using Queries = tile::OperandA<kPanelChannels>;

  // The queries go from global memory straight into the operands' registers.
  HEEDFUL_DEVICE void take_queries(const core::WorkItem& item) {
    const core::Problem& problem = call_.problem;
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      const tile::Row at = gpu::rows_from(call_, 0).of_lane(item, row);
      const core::CachePlace place = gpu::query_place<!kConfig.listed>(call_, item, at);
      const auto words_of = [&](const core::HeadTensor& tensor) {
        return static_cast<const uint32_t*>(tensor.row(place.outer, place.token, at.head)) + tile::quad_lane();
      };
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int first_channel = ((qk_warp_ * kPanels) + panel) * kPanelChannels;
        const bool has_ropes = panel == kPanels - 1 && qk_warp_ == kQkWarps - 1;
        const int channels = has_ropes ? problem.shape.dim : problem.shape.dim_v - first_channel;
        load_row(queries_[panel][0], row,
                 has_ropes ? words_of(problem.q) : words_of(problem.q_latent) + (first_channel / 2),
                 at.live ? channels : 0);
      }
    }
    if (!problem.rotary || qk_warp_ != kQkWarps - 1) return;
    arch::named_barrier_sync(kRopesReady, kRopeThreads);
#pragma unroll
    for (int step = 0; step < Queries::kSteps; ++step)
      tile::load_operand_a<kType, kType>(queries_[kPanels - 1][0].steps[step], shared_.q_rope, 0, step);
    arch::named_barrier_arrive(kRopesTaken, kRopeThreads);
  }

  static HEEDFUL_DEVICE void load_row(Queries& queries, int row, const uint32_t* words, int channels) {
#pragma unroll
    for (int chunk = 0; chunk < 2 * Queries::kSteps; ++chunk) {
      queries.steps[chunk / 2][row + (2 * (chunk % 2))] =
          chunk * gpu::kVecChannels < channels ? words[chunk * tile::kQuadLanes] : 0;
    }
  }

  HEEDFUL_DEVICE void score() {
    shared_.barriers[stage_.index()].full.wait(stage_.phase());
    Scores chains[kPanels][1] = {};  // one chain of dependent MMAs for each panel
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto& keys = panel_of(shared_.tiles[stage_.index()], (qk_warp_ * kPanels) + panel);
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
  Queries queries_[kPanels][1];
};

}  // namespace heedful::sm90::slim_mla
