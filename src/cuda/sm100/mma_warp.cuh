// The MMA warp. The leader CTA's issues every QK and PV of the cluster. The other CTA's takes the same steps, but only
// tells the leader when its half of each operand is there: cp.async can arrive only on a barrier of its own CTA.
#pragma once

#include "cuda/sm100/shared.cuh"

namespace heedful::sm100 {

template <DType kType>
class MmaWarp {
 public:
  HEEDFUL_DEVICE MmaWarp(const Parameters& parameters, Shared<kType>& shared)
      : shared_(shared),
        stored_(core::is_fp8(kType) ? parameters.call.problem.q.dtype : kType),
        tensor_memory_(arch::uniform(shared.tensor_memory)),
        gathers_(parameters.loading != Loading::kTma),
        is_leader_(arch::cluster_rank() == kLeader) {}

  // QK of tile n + 1 is issued before PV of tile n, which gives the softmax the time of both.
  HEEDFUL_DEVICE void run() {
    PipelineState<1> queries;
    shared_.items.each([&](const core::WorkItem& item) {
      const int tiles = arch::uniform(item.tiles.count());
      if (is_leader_) shared_.queries.full.wait(queries.phase());
      queries.advance();
#pragma unroll 1
      for (int iteration = 0; iteration <= tiles; ++iteration) {
        if (iteration < tiles) issue_qk(iteration == tiles - 1);
        if (iteration > 0) issue_pv((iteration - 1) % kSegmentTiles == 0);
      }
    });
  }

 private:
  using Buffers = Shared<kType>;
  static constexpr int kElementBytes = Buffers::kElementBytes;
  static constexpr int kStepElements = arch::kStepBytes / kElementBytes;
  static constexpr int kMmaChannels = 128;  // per CTA, since N is at most 256

  template <class Tile>
  static HEEDFUL_DEVICE arch::SharedOperand along_rows(const Tile& tile, int step) {
    return arch::SharedOperand::at(tile.address()).advanced(arch::step_along_rows<Tile>(step));
  }

  // Once a buffer is full in both CTAs, one lane of the leader calls issue(). The MMAs' end marks the buffer empty.
  template <class Issue>
  HEEDFUL_DEVICE void consume(StageBarriers& barriers, typename Buffers::Stage stage, Issue issue) const {
    barriers.full.wait(stage.phase());
    if (!is_leader_) return arrive_in_leader(barriers.full);
    if (gathers_) arch::fence_async_proxy();
    arch::fence_tensor_work_after_sync();
    if (arch::elect_one()) {
      issue();
      arch::arrive_after_mmas(barriers.empty);
    }
    __syncwarp();
  }

  // The scores' buffer is free: it last held tile n - 2, whose P has been waited for.
  HEEDFUL_DEVICE void issue_qk(bool is_last) {
    constexpr int kSubtileSteps = Buffers::kSubtileChannels / kStepElements;
    const auto mma = arch::PairMma::of(stored_, stored_, arch::Along::kK, kTileKeys);
    const uint32_t scores = tensor_memory_ + (scores_.index() * kHalfKeys);
#pragma unroll
    for (int subtile = 0; subtile < Buffers::kFirstValueSubtile; ++subtile) {
      consume(shared_.subtile_barriers[keys_.index()][subtile], keys_, [&] {
#pragma unroll
        for (int step = 0; step < kSubtileSteps; ++step) {
          mma.start<kElementBytes>(scores, along_rows(shared_.q_latent, (subtile * kSubtileSteps) + step),
                                   along_rows(shared_.subtiles[keys_.index()][subtile], step), subtile + step > 0);
        }
      });
    }
    consume(shared_.rope_barriers[keys_.index()], keys_, [&] {
#pragma unroll
      for (int step = 0; step < gpu::kMaxRopeChannels / kStepElements; ++step) {
        mma.start<kElementBytes>(scores, along_rows(shared_.q_rope, step),
                                 along_rows(shared_.ropes[keys_.index()], step), true);
      }
      arch::arrive_after_mmas(shared_.qk_done[scores_.index()]);
      if (is_last) arch::arrive_after_mmas(shared_.queries.empty);
    });
    keys_.advance();
    scores_.advance();
  }

  // A segment's first PV overwrites the accumulator. The softmax warps have read it, or this P would not be ready.
  HEEDFUL_DEVICE void issue_pv(bool is_first) {
    if (is_leader_) shared_.probs_ready.wait(probs_.phase());
#pragma unroll
    for (int index = 0; index < kCtas * Buffers::kQuarterSubtiles; ++index) {
      const int subtile = Buffers::kFirstValueSubtile + index;
      consume(shared_.subtile_barriers[values_.index()][subtile], values_, [&] {
        const int half = index / Buffers::kQuarterSubtiles;
        issue_pv_subtile(shared_.subtiles[values_.index()][subtile], half,
                         index % Buffers::kQuarterSubtiles * Buffers::kSubtileChannels, !is_first || half > 0);
        if (subtile == Buffers::kSubtiles - 1) arch::arrive_after_mmas(shared_.pv_done);
      });
    }
    values_.advance();
    probs_.advance();
  }

  // `first_channel` counts within the CTA's half of the channels.
  HEEDFUL_DEVICE void issue_pv_subtile(const Subtile& subtile, int key_half, int first_channel,
                                       bool accumulates) const {
    constexpr int kBytesPerChannel = sizeof(Subtile) / Buffers::kSubtileChannels;
    constexpr int kPanelSteps = arch::kPanelRowBytes / arch::kStepBytes;
    const auto mma = arch::PairMma::of(kType, stored_, arch::Along::kN, kCtas * kMmaChannels);
    const auto latents = arch::SharedOperand::at(subtile.address(), Subtile::kPanelBytes);
#pragma unroll
    for (int channel = 0; channel < Buffers::kSubtileChannels; channel += kMmaChannels) {
#pragma unroll
      for (int step = 0; step < kHalfKeys / kStepElements; ++step) {
        mma.start<kElementBytes>(
            tensor_memory_ + kOutputColumn + first_channel + channel,
            along_rows(shared_.probs, (key_half * kPanelSteps) + step),
            latents.advanced((channel * kBytesPerChannel) + (step * kStepElements * arch::kPanelRowBytes)),
            accumulates || step > 0);
      }
    }
  }

  Buffers& shared_;
  const DType stored_;  // of the queries and the cache, in shared memory
  const uint32_t tensor_memory_;
  const bool gathers_;
  const bool is_leader_;
  typename Buffers::Stage keys_;
  typename Buffers::Stage values_;
  PipelineState<kScoreBuffers> scores_;
  PipelineState<1> probs_;
};

}  // namespace heedful::sm100
