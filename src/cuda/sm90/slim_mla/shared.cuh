// The slim MLA kernel's warps, its shared memory, and the barriers through which they meet.
#pragma once

#include "cuda/common/merge_together.cuh"
#include "cuda/pipeline/item_ring.cuh"
#include "cuda/sm90/slim_mla/config.hpp"

namespace heedful::sm90::slim_mla {

inline constexpr int kSummerWarps = 4;
inline constexpr int kScorerWarps = 3;
inline constexpr int kLoaderWarp = kSummerWarps + kScorerWarps;
inline constexpr int kItemWarps = kLoaderWarp + 1;
inline constexpr int kScoutWarp = kItemWarps;
inline constexpr int kWarps = kScoutWarp + 1;
inline constexpr int kThreads = kWarps * arch::kWarpThreads;

inline constexpr int kStages = 8;
// More would only queue up, unfairly among the multiprocessors, and delay every other read.
inline constexpr int kTilesInFlight = 3;

// Barrier 0 is that of the item warps.
inline constexpr int kEndBarrier = 1;
inline constexpr int kGuessBarrier = 2;
inline constexpr int kScorersBarrier = 3;
inline constexpr int kSummersBarrier = 4;

using Scores = tile::Fragment<kTileKeys>;
using Panel = arch::SwizzledTile<kTileKeys, 2 * kPanelChannels>;
using Tile = arch::SwizzledTile<kTileKeys, 2 * (kLatent + kRopeChannels)>;  // its last panel has the ropes
inline constexpr int kTileBytes = sizeof(Tile);
inline constexpr int kLatentPanels = kLatent / kPanelChannels;
static_assert(kRopeChannels == kPanelChannels);

HEEDFUL_DEVICE Panel& panel_of(Tile& tile, int index) { return reinterpret_cast<Panel*>(&tile)[index]; }

struct Shared {
  Tile tiles[kStages];
  arch::SwizzledTile<kRows, 2 * kRopeChannels> q_rope;
  Panel scouted[kTilesInFlight];  // never read
  Scores shares[kStages][kScorerWarps][arch::kWarpThreads];
  float largest_sums[kSummerWarps][kRows];  // in size, of a part

  Handover handovers[kStages];    // loaded: loader -> scorers; consumed: each summer -> loader
  arch::Barrier scored[kStages];  // each scorer thread -> summers
  arch::Barrier scouted_loaded[kTilesInFlight];

  ItemRing items;
  gpu::DecodeItem guess;  // the scout's copy
  gpu::Stretch stretch;
  gpu::StretchWalk walk;
  gpu::OwnParts<gpu::kMostLatentChannels, true> own_parts;

  HEEDFUL_DEVICE void cut_next(const gpu::DecodeCall& call, int32_t key_grid, gpu::DecodeItem& item) {
    walk.cut_next<kTileKeys>(call, stretch, key_grid, item);
  }

  HEEDFUL_DEVICE void init() {
    for (Handover& handover : handovers) handover.init(1, kSummerWarps);
    for (arch::Barrier& barrier : scored) barrier.init(kScorerWarps * arch::kWarpThreads);
    for (arch::Barrier& barrier : scouted_loaded) barrier.init(1);
    own_parts.init();
    items.init(kSummerWarps + kScorerWarps + 1);
    arch::publish_barriers();
  }
};

}  // namespace heedful::sm90::slim_mla
