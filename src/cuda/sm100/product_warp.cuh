// The product warp. The leader's issues every QK and PV of the pair. The other block's goes through the same steps, but
// only passes on that its own half of each operand is there: a gather can arrive on no barrier but its own block's.
#pragma once

#include "cuda/sm100/shared.cuh"

namespace heedful::sm100 {

template <DType kType>
class ProductWarp {
 public:
  HEEDFUL_DEVICE ProductWarp(const Parameters& parameters, Shared<kType>& shared)
      : shared_(shared),
        stored_(core::is_fp8(kType) ? parameters.call.problem.q.dtype : kType),
        tensor_memory_(arch::uniform(shared.tensor_memory)),
        gathers_(parameters.loading != Loading::kBoxes),
        leads_(arch::cluster_rank() == kLeader) {}

  // Each QK goes before the PV of the tile before it, which gives the softmax the time of both.
  HEEDFUL_DEVICE void run() {
    RingCursor<1> queries;
    shared_.each_item([&](const gpu::DecodeItem& item) {
      const int tiles = arch::uniform(item.tiles.count);
      if (leads_) shared_.queries.loaded.wait(queries.parity());
      queries.advance();
#pragma unroll 1
      for (int turn = 0; turn <= tiles; ++turn) {
        if (turn < tiles) score(turn == tiles - 1);
        if (turn > 0) sum((turn - 1) % kSegmentTiles == 0);
      }
    });
  }

 private:
  using Buffers = Shared<kType>;
  static constexpr int kElementBytes = Buffers::kElementBytes;
  static constexpr int kStepElements = arch::kStepBytes / kElementBytes;
  static constexpr int kProductChannels = 128;  // of each block, since N is at most 256

  template <class Tile>
  static HEEDFUL_DEVICE arch::SharedOperand along_rows(const Tile& tile, int step) {
    return arch::SharedOperand::at(tile.address()).advanced(arch::step_along_rows<Tile>(step));
  }

  // Once a buffer is full in both blocks, one lane of the leader calls issue().
  template <class Issue>
  HEEDFUL_DEVICE void use(Handover& handover, typename Buffers::Stage stage, Issue issue) const {
    handover.loaded.wait(stage.parity());
    if (!leads_) return tell_leader(handover.loaded);
    if (gathers_) arch::fence_async_proxy();
    arch::fence_tensor_work_after_sync();
    if (arch::elect_one()) {
      issue();
      arch::arrive_after_products(handover.consumed);
    }
    __syncwarp();
  }

  // The scores' buffer is free, since the weights of the tile before the last have been waited for.
  HEEDFUL_DEVICE void score(bool is_last) {
    constexpr int kSlabSteps = Buffers::kSlabChannels / kStepElements;
    const auto product = arch::PairProduct::of(stored_, stored_, arch::Along::kK, kTileKeys);
    const uint32_t scores = tensor_memory_ + (scores_.slot() * kHalfKeys);
#pragma unroll
    for (int slab = 0; slab < Buffers::kFirstValueSlab; ++slab) {
      use(shared_.slab_handovers[keys_.slot()][slab], keys_, [&] {
#pragma unroll
        for (int step = 0; step < kSlabSteps; ++step) {
          product.start<kElementBytes>(scores, along_rows(shared_.q_latent, (slab * kSlabSteps) + step),
                                       along_rows(shared_.slabs[keys_.slot()][slab], step), slab + step > 0);
        }
      });
    }
    use(shared_.rope_handovers[keys_.slot()], keys_, [&] {
#pragma unroll
      for (int step = 0; step < gpu::kMostRopeChannels / kStepElements; ++step) {
        product.start<kElementBytes>(scores, along_rows(shared_.q_rope, step),
                                     along_rows(shared_.ropes[keys_.slot()], step), true);
      }
      arch::arrive_after_products(shared_.scored[scores_.slot()]);
      if (is_last) arch::arrive_after_products(shared_.queries.consumed);
    });
    keys_.advance();
    scores_.advance();
  }

  // A segment's first PV overwrites the sums. They have been stored, or its weights would not be there.
  HEEDFUL_DEVICE void sum(bool is_first) {
    if (leads_) shared_.weighted.wait(weights_.parity());
#pragma unroll
    for (int index = 0; index < kBlocks * Buffers::kQuarterSlabs; ++index) {
      const int slab = Buffers::kFirstValueSlab + index;
      use(shared_.slab_handovers[values_.slot()][slab], values_, [&] {
        const int half = index / Buffers::kQuarterSlabs;
        add_slab(shared_.slabs[values_.slot()][slab], half, index % Buffers::kQuarterSlabs * Buffers::kSlabChannels,
                 !is_first || half > 0);
        if (slab == Buffers::kSlabs - 1) arch::arrive_after_products(shared_.summed);
      });
    }
    values_.advance();
    weights_.advance();
  }

  // `first_channel` counts within the block's half.
  HEEDFUL_DEVICE void add_slab(const Slab& slab, int key_half, int first_channel, bool accumulates) const {
    constexpr int kBytesPerChannel = sizeof(Slab) / Buffers::kSlabChannels;
    constexpr int kPanelSteps = arch::kPanelRowBytes / arch::kStepBytes;
    const auto product = arch::PairProduct::of(kType, stored_, arch::Along::kN, kBlocks * kProductChannels);
    const auto latents = arch::SharedOperand::at(slab.address(), Slab::kPanelBytes);
#pragma unroll
    for (int channel = 0; channel < Buffers::kSlabChannels; channel += kProductChannels) {
#pragma unroll
      for (int step = 0; step < kHalfKeys / kStepElements; ++step) {
        product.start<kElementBytes>(
            tensor_memory_ + kOutputColumn + first_channel + channel,
            along_rows(shared_.weights, (key_half * kPanelSteps) + step),
            latents.advanced((channel * kBytesPerChannel) + (step * kStepElements * arch::kPanelRowBytes)),
            accumulates || step > 0);
      }
    }
  }

  Buffers& shared_;
  const DType stored_;  // of the queries and the cache, in shared memory
  const uint32_t tensor_memory_;
  const bool gathers_;
  const bool leads_;
  typename Buffers::Stage keys_;
  typename Buffers::Stage values_;
  RingCursor<kScoreBuffers> scores_;
  RingCursor<1> weights_;
};

}  // namespace heedful::sm100
