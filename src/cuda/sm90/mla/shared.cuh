// The MLA kernel's shared memory, and the barriers through which its warps meet.
#pragma once

#include "cuda/sm90/item_ring.cuh"
#include "cuda/sm90/mla/config.hpp"
#include "cuda/tile/score_terms.cuh"

namespace heedful::sm90::mla {

using arch::kWarpgroupThreads;
using arch::kWarpgroupWarps;
using core::DType;

inline constexpr int kSummers = 2;
inline constexpr int kWarps = (2 + kSummers) * kWarpgroupWarps;
inline constexpr int kThreads = kWarps * arch::kWarpThreads;
inline constexpr int kBoxWarps = 3;  // that feed the copy engine: one for each half, and one for the rotary parts
inline constexpr int kMostHeldChannels = 384;  // of Q, in the scorer's registers

template <int kLatent>
struct NarrowStage {
  static constexpr int kKeys = kTileKeys / 2;

  arch::SwizzledTile<kKeys, kLatent / kSummers> halves[kSummers];
  arch::SwizzledTile<kKeys, kRopeChannels> ropes;
};

// A tile's place in the rings.
template <Config kConfig>
struct TileCursor {
  RingCursor<kConfig.stages()> stage;
  uint32_t first_half = 0;

  HEEDFUL_DEVICE uint32_t half(uint32_t index) const { return wrapped(first_half + index); }
  HEEDFUL_DEVICE void advance() {
    stage.advance();
    first_half = half(kSummers);
  }

 private:
  static HEEDFUL_DEVICE uint32_t wrapped(uint32_t half) {
    return half >= kConfig.halves ? half - kConfig.halves : half;
  }
};

// What the summers multiply a row by.
struct RowFactors {
  float before;  // this tile's product
  float after;   // an item's last
};

// What the scheduler adds to an item.
struct ItemNotes {
  core::KeyRange first_window;  // core::sliding_window of the first query
  tile::ScoreScale scale;
  int32_t slot;  // of a part
};

// An item's queries come through the rings too, as a tile before its first, which the scorer alone reads.
template <Config kConfig>
struct Shared {
  static constexpr int kHalfChannels = kConfig.latent / kSummers;
  static constexpr int kHeldChannels = core::min(kConfig.latent, kMostHeldChannels);
  static constexpr int kTailChannels = kConfig.latent - kHeldChannels;
  using Half = arch::SwizzledTile<kTileKeys, 2 * kHalfChannels>;
  using Ropes = arch::SwizzledTile<kTileKeys, 2 * kRopeChannels>;
  using QueryTail = arch::SwizzledTile<kRows, 2 * core::max(kTailChannels, kRopeChannels)>;

  Half halves[kConfig.halves];
  Ropes ropes[kConfig.stages()];  // once the scores are known, the weights take their place, which they fill exactly
  Ropes q_rope;
  QueryTail q_tail;
  [[no_unique_address]] Tiles<NarrowStage<kConfig.latent>, kConfig.narrow_stages> narrow;
  RowFactors factors[kConfig.stages()][kRows];

  arch::Barrier loaded[kConfig.stages()];              // each box warp, or else each loader thread -> scorer
  arch::Barrier scored[kConfig.stages()][kSummers];    // each scorer warp -> a summer: the weights and factors
  arch::Barrier consumed[kConfig.stages()][kSummers];  // each warp of that summer, in each block of a pair -> loader

  ItemRing items;
  ItemNotes notes[ItemRing::kSlots];
  gpu::Stretch stretch;
  gpu::StretchWalk walk;  // the scheduler's own, for want of registers

  HEEDFUL_DEVICE void init(const Parameters& parameters) {
    for (int stage = 0; stage < kConfig.stages(); ++stage) {
      loaded[stage].init(parameters.gathers ? kWarpgroupThreads : kBoxWarps);
      for (arch::Barrier& barrier : scored[stage]) barrier.init(kWarpgroupWarps);
      for (arch::Barrier& barrier : consumed[stage]) barrier.init(parameters.cluster * kWarpgroupWarps);
    }
    items.init(kWarps);
    arch::publish_barriers();
  }
};

}  // namespace heedful::sm90::mla
