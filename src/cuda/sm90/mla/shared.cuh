// The MLA kernel's shared memory, and the barriers through which its warps meet.
#pragma once

#include "cuda/common/cooperative_combine.cuh"
#include "cuda/pipeline/item_queue.cuh"
#include "cuda/sm90/mla/config.hpp"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/segment_totals.cuh"

namespace heedful::sm90::mla {

using arch::kWarpgroupThreads;
using arch::kWarpgroupWarps;
using core::DType;

inline constexpr int kPvGroups = 2;
inline constexpr int kWarps = (2 + kPvGroups) * kWarpgroupWarps;
inline constexpr int kThreads = kWarps * arch::kWarpThreads;
inline constexpr int kTmaWarps = 3;           // that feed TMA: one for each half, and one for the rotary parts
inline constexpr int kMaxHeldChannels = 384;  // of Q, in the scorer's registers
// An item's segments count back from its last tile, so that the tiles that are left tell where one ends.
inline constexpr int kSegmentTiles = tile::kSegmentKeys / kTileKeys;

template <int kLatent>
struct Fp8Stage {
  static constexpr int kKeys = kTileKeys / 2;

  arch::SwizzledTile<kKeys, kLatent / kPvGroups> halves[kPvGroups];
  arch::SwizzledTile<kKeys, kRopeChannels> ropes;
};

// A place in the ring of narrow stages. Two groups of warps take its stages in turn, and so share them if their number
// is odd. A barrier tells only odd laps from even ones, so there are barriers for two laps: each then serves one group,
// which sees its every phase.
template <int kStages>
struct Fp8State {
  PipelineState<2 * kStages> barrier;

  HEEDFUL_DEVICE uint32_t stage() const { return barrier.index() % kStages; }
  HEEDFUL_DEVICE Fp8State moved(int steps) const { return {barrier.advanced((4 * kStages) + steps)}; }
};

// A tile's place in the rings.
template <Config kConfig>
struct TileState {
  PipelineState<kConfig.stages()> stage;
  uint32_t first_half = 0;  // needed only in an odd ring

  HEEDFUL_DEVICE uint32_t half(uint32_t index) const {
    return kConfig.halves % kPvGroups == 0 ? (kPvGroups * stage.index()) + index : wrapped(first_half + index);
  }
  HEEDFUL_DEVICE void advance() {
    stage.advance();
    first_half = wrapped(first_half + kPvGroups);
  }

 private:
  static HEEDFUL_DEVICE uint32_t wrapped(uint32_t half) {
    return half >= kConfig.halves ? half - kConfig.halves : half;
  }
};

// What the scorer adds to an item.
struct ItemNotes {
  core::KeyRange first_window;
  tile::ScoreScale scale;
  int32_t partial;  // of a part
  // Until the last tile is scored, what undoes the scaling of BF16 queries into FP16's range. Then the output's factor.
  float row_factors[kRows];
  core::SoftmaxState states[kRows];  // of the segment that has ended last
};

// An item's queries come through the rings too, as a tile before its first, which the scorer alone reads. It then
// arrives on `empty` in the summers' place.
template <Config kConfig>
struct Shared {
  static constexpr int kHalfChannels = kConfig.latent / kPvGroups;
  static constexpr int kHeldChannels = core::min(kConfig.latent, kMaxHeldChannels);
  static constexpr int kTailChannels = kConfig.latent - kHeldChannels;
  static constexpr int kFp8Stages = core::max(kConfig.fp8_stages, 1);
  using Half = arch::SwizzledTile<kTileKeys, 2 * kHalfChannels>;
  using Ropes = arch::SwizzledTile<kTileKeys, 2 * kRopeChannels>;
  using QueryTail = arch::SwizzledTile<kRows, 2 * core::max(kTailChannels, kRopeChannels)>;

  Half halves[kConfig.halves];
  Ropes ropes[kConfig.stages()];  // once the scores are known, the weights take their place, which they fill exactly
  Ropes q_rope;
  QueryTail q_tail;
  [[no_unique_address]] arch::Tiles<Fp8Stage<kConfig.latent>, kConfig.fp8_stages> fp8;
  // For the sums of each quad's two rows, before a tile is added.
  float2 corrections[kConfig.stages()][kRows / tile::kLaneRows];
  float acc_absmax_of[kPvGroups][kRows];  // in size, of a part

  // For each half; the rotary parts go with the second.
  arch::Barrier full[kConfig.stages()][kPvGroups];    // `producers` -> scorer
  arch::Barrier scored[kConfig.stages()][kPvGroups];  // each scorer thread -> its summer: the weights and corrections
  arch::Barrier empty[kConfig.stages()][kPvGroups];   // each warp of its summer, in each block of a pair -> loaders
  // Loaded: each thread of two loader warps. Consumed: two warps of each summer.
  StageBarriers fp8_barriers[2 * kFp8Stages];

  ItemQueue items;
  ItemNotes notes[ItemQueue::kStages];
  gpu::StreamKRange range;
  gpu::RangeWalk walk;  // the scheduler's own, for want of registers
  gpu::OwnPartials<gpu::kMaxLatentChannels, true> own_partials;

  HEEDFUL_DEVICE void make_next_item(const gpu::DecodeCall& call, int32_t key_grid, gpu::DecodeItem& item) {
    walk.make_next_item<kTileKeys>(call, range, key_grid, item);
    gpu::ensure_a_tile(item);
  }

  // The arrivals on `full`: the warps of a summer that widens, every thread that gathers, or the box warps.
  static HEEDFUL_DEVICE int producers(const Parameters& parameters, int half) {
    if (kConfig.fp8_cache) return kWarpgroupWarps;
    return parameters.gathers ? kWarpgroupThreads : 1 + half;
  }

  // Frees a stage's barriers, its rotary parts, and any half that is not late.
  HEEDFUL_DEVICE void wait_for_stage(PipelineState<kConfig.stages()> stage) {
    for (arch::Barrier& barrier : empty[stage.index()]) barrier.wait(stage.phase() ^ 1U);
  }

  HEEDFUL_DEVICE void init(const Parameters& parameters) {
    for (int stage = 0; stage < kConfig.stages(); ++stage) {
      for (int half = 0; half < kPvGroups; ++half) {
        full[stage][half].init(producers(parameters, half));
        scored[stage][half].init(kWarpgroupThreads);
        empty[stage][half].init(parameters.cluster * kWarpgroupWarps);
      }
    }
    if constexpr (kConfig.fp8_cache) {
      for (StageBarriers& barriers : fp8_barriers)
        barriers.init(kWarpgroupThreads / 2, kPvGroups * kWarpgroupWarps / 2);
    }
    own_partials.init();
    items.init(kWarps);
    arch::publish_barriers();
  }
};

}  // namespace heedful::sm90::mla
