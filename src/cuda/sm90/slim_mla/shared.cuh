// The slim MLA kernel's warps, shared memory and barriers. A tile's "ropes" are its RoPE channels.
#pragma once

#include "cuda/pipeline/item_queue.cuh"
#include "cuda/sm90/slim_mla/config.hpp"

namespace heedful::sm90::slim_mla {

inline constexpr int kPvWarps = 4;
inline constexpr int kQkWarps = 3;
inline constexpr int kProducerWarp = kPvWarps + kQkWarps;
inline constexpr int kWarps = kProducerWarp + 1;
inline constexpr int kThreads = kWarps * arch::kWarpThreads;

inline constexpr int kStages = 8;

inline constexpr int kQkBarrier = 1;  // a named barrier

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
  Scores score_slices[kStages][kQkWarps][arch::kWarpThreads];

  StageBarriers barriers[kStages];      // full: producer -> QK warps; empty: each PV warp -> producer
  arch::Barrier scores_ready[kStages];  // each QK thread -> PV warps

  ItemQueue<> items;

  HEEDFUL_DEVICE void init() {
    for (StageBarriers& stage : barriers) stage.init(1, kPvWarps);
    for (arch::Barrier& barrier : scores_ready) barrier.init(kQkWarps * arch::kWarpThreads);
    items.init(kWarps);
    arch::publish_barriers();
  }
};

}  // namespace heedful::sm90::slim_mla
