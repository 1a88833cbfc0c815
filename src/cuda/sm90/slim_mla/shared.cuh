// The slim MLA kernel's warps, its shared memory, and the barriers through which they meet.
#pragma once

#include "cuda/common/merge_together.cuh"
#include "cuda/pipeline/item_ring.cuh"
#include "cuda/sm90/slim_mla/config.hpp"

namespace heedful::sm90::slim_mla {

inline constexpr int kSummerWarps = 8;
inline constexpr int kScorerPairs = 2;
inline constexpr int kPairWarps = 2;
inline constexpr int kScorerWarps = kScorerPairs * kPairWarps;
inline constexpr int kLoaderWarp = kSummerWarps + kScorerWarps;
inline constexpr int kItemWarps = kLoaderWarp + 1;
inline constexpr int kScoutWarp = kItemWarps;
inline constexpr int kWarps = 16;  // the last two only merge
inline constexpr int kThreads = kWarps * arch::kWarpThreads;

inline constexpr int kStages = 8;
// More would only queue up, unfairly among the multiprocessors, and delay every other read.
inline constexpr int kTilesInFlight = 3;

// Barrier 0 is that of the item warps.
inline constexpr int kEndBarrier = 1;
inline constexpr int kGuessBarrier = 2;
inline constexpr int kScorersBarrier = 3;
inline constexpr int kSummersBarrier = 4;  // and the next, for a second slab

using Scores = tile::Fragment<kTileKeys>;
using Latents = arch::SwizzledTile<kTileKeys, 2 * kLatent>;
using Ropes = arch::SwizzledTile<kTileKeys, 2 * kRopeChannels>;
inline constexpr int kTileBytes = sizeof(Latents) + sizeof(Ropes);

template <Config kConfig>
struct Shared {
  static constexpr int kRows = kConfig.slabs * kSlabRows;
  static constexpr int kSlabSummers = kSummerWarps / kConfig.slabs;

  Latents latents[kStages];
  Ropes ropes[kStages];
  arch::SwizzledTile<kRows, 2 * kRopeChannels> q_rope;
  Ropes scouted[kTilesInFlight];  // never read
  Scores shares[kStages][kConfig.slabs][kPairWarps][arch::kWarpThreads];
  float largest_sums[kSlabSummers][kRows];  // in size, of a part

  Handover handovers[kStages];                   // loaded: loader -> scorers; consumed: each summer -> loader
  arch::Barrier scored[kStages][kConfig.slabs];  // each scorer thread -> summers
  arch::Barrier scouted_loaded[kTilesInFlight];

  ItemRing items;
  gpu::DecodeItem guess;  // the scout's copy
  gpu::Stretch stretch;
  gpu::StretchWalk walk;
  gpu::OwnParts own_parts;

  HEEDFUL_DEVICE void cut_next(const gpu::DecodeCall& call, int32_t key_grid, gpu::DecodeItem& item) {
    walk.cut_next<kTileKeys>(call, stretch, key_grid, item);
  }

  HEEDFUL_DEVICE void init() {
    for (Handover& handover : handovers) handover.init(1, kSummerWarps);
    for (auto& barriers : scored) {
      for (arch::Barrier& barrier : barriers) barrier.init(kPairWarps * arch::kWarpThreads);
    }
    for (arch::Barrier& barrier : scouted_loaded) barrier.init(1);
    own_parts.init();
    items.init(kSummerWarps + kScorerWarps + 1);
    arch::publish_barriers();
  }
};

}  // namespace heedful::sm90::slim_mla
