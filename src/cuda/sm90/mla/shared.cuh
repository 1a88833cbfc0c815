// The MLA kernel's shared memory, and the barriers through which its warps meet.
#pragma once

#include "cuda/common/merge_together.cuh"
#include "cuda/pipeline/item_ring.cuh"
#include "cuda/sm90/mla/config.hpp"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/segment_totals.cuh"

namespace heedful::sm90::mla {

using arch::kWarpgroupThreads;
using arch::kWarpgroupWarps;
using core::DType;

inline constexpr int kSummers = 2;
inline constexpr int kWarps = (2 + kSummers) * kWarpgroupWarps;
inline constexpr int kThreads = kWarps * arch::kWarpThreads;
inline constexpr int kBoxWarps = 3;  // that feed the copy engine: one for each half, and one for the rotary parts
inline constexpr int kMostHeldChannels = 384;  // of Q, in the scorer's registers
// An item's segments count back from its last tile, so that the tiles that are left tell where one ends.
inline constexpr int kSegmentTiles = tile::kSegmentKeys / kTileKeys;

template <int kLatent>
struct NarrowStage {
  static constexpr int kKeys = kTileKeys / 2;

  arch::SwizzledTile<kKeys, kLatent / kSummers> halves[kSummers];
  arch::SwizzledTile<kKeys, kRopeChannels> ropes;
};

// A place in the ring of narrow stages. Two groups of warps take its stages in turn, and so share them if their number
// is odd. A barrier tells only odd laps from even ones, so there are barriers for two laps: each then serves one group,
// which sees its every phase.
template <int kStages>
struct NarrowCursor {
  RingCursor<2 * kStages> barrier;

  HEEDFUL_DEVICE uint32_t stage() const { return barrier.slot() % kStages; }
  HEEDFUL_DEVICE NarrowCursor moved(int steps) const { return {barrier.advanced((4 * kStages) + steps)}; }
};

// A tile's place in the rings.
template <Config kConfig>
struct TileCursor {
  RingCursor<kConfig.stages()> stage;
  uint32_t first_half = 0;  // needed only in an odd ring

  HEEDFUL_DEVICE uint32_t half(uint32_t index) const {
    return kConfig.halves % kSummers == 0 ? (kSummers * stage.slot()) + index : wrapped(first_half + index);
  }
  HEEDFUL_DEVICE void advance() {
    stage.advance();
    first_half = wrapped(first_half + kSummers);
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
  int32_t slot;  // of a part
  // Until the last tile is scored, what undoes the scaling of BF16 queries into FP16's range. Then the output's factor.
  float row_factors[kRows];
  core::SoftmaxState states[kRows];  // of the segment that has ended last
};

// An item's queries come through the rings too, as a tile before its first, which the scorer alone reads. It then
// arrives on `consumed` in the summers' place.
template <Config kConfig>
struct Shared {
  static constexpr int kHalfChannels = kConfig.latent / kSummers;
  static constexpr int kHeldChannels = core::min(kConfig.latent, kMostHeldChannels);
  static constexpr int kTailChannels = kConfig.latent - kHeldChannels;
  static constexpr int kNarrowStages = core::max(kConfig.narrow_stages, 1);
  using Half = arch::SwizzledTile<kTileKeys, 2 * kHalfChannels>;
  using Ropes = arch::SwizzledTile<kTileKeys, 2 * kRopeChannels>;
  using QueryTail = arch::SwizzledTile<kRows, 2 * core::max(kTailChannels, kRopeChannels)>;

  Half halves[kConfig.halves];
  Ropes ropes[kConfig.stages()];  // once the scores are known, the weights take their place, which they fill exactly
  Ropes q_rope;
  QueryTail q_tail;
  [[no_unique_address]] arch::Tiles<NarrowStage<kConfig.latent>, kConfig.narrow_stages> narrow;
  // For the sums of each quad's two rows, before a tile is added.
  float2 corrections[kConfig.stages()][kRows / tile::kLaneRows];
  float largest_sums[kSummers][kRows];  // in size, of a part

  // For each half; the rotary parts go with the second.
  arch::Barrier loaded[kConfig.stages()][kSummers];    // `loaders` -> scorer
  arch::Barrier scored[kConfig.stages()][kSummers];    // each scorer thread -> its summer: the weights and corrections
  arch::Barrier consumed[kConfig.stages()][kSummers];  // each warp of its summer, in each block of a pair -> loaders
  // Loaded: each thread of two loader warps. Consumed: two warps of each summer.
  Handover narrow_handovers[2 * kNarrowStages];

  ItemRing items;
  ItemNotes notes[ItemRing::kSlots];
  gpu::Stretch stretch;
  gpu::StretchWalk walk;  // the scheduler's own, for want of registers
  gpu::OwnParts<gpu::kMostLatentChannels, true> own_parts;

  HEEDFUL_DEVICE void cut_next(const gpu::DecodeCall& call, int32_t key_grid, gpu::DecodeItem& item) {
    walk.cut_next<kTileKeys>(call, stretch, key_grid, item);
    gpu::ensure_a_tile(item);
  }

  // The arrivals on `loaded`: the warps of a summer that widens, every thread that gathers, or the box warps.
  static HEEDFUL_DEVICE int loaders(const Parameters& parameters, int half) {
    if (kConfig.fp8_cache) return kWarpgroupWarps;
    return parameters.gathers ? kWarpgroupThreads : 1 + half;
  }

  // Frees a stage's barriers, its rotary parts, and any half that is not late.
  HEEDFUL_DEVICE void wait_for_stage(RingCursor<kConfig.stages()> stage) {
    for (arch::Barrier& barrier : consumed[stage.slot()]) barrier.wait(stage.parity() ^ 1U);
  }

  HEEDFUL_DEVICE void init(const Parameters& parameters) {
    for (int stage = 0; stage < kConfig.stages(); ++stage) {
      for (int half = 0; half < kSummers; ++half) {
        loaded[stage][half].init(loaders(parameters, half));
        scored[stage][half].init(kWarpgroupThreads);
        consumed[stage][half].init(parameters.cluster * kWarpgroupWarps);
      }
    }
    if constexpr (kConfig.fp8_cache) {
      for (Handover& handover : narrow_handovers) handover.init(kWarpgroupThreads / 2, kSummers * kWarpgroupWarps / 2);
    }
    own_parts.init();
    items.init(kWarps);
    arch::publish_barriers();
  }
};

}  // namespace heedful::sm90::mla
