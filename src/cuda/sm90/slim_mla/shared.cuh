// The slim MLA kernel's warps, shared memory and barriers. A tile's "ropes" are its RoPE channels.
#pragma once

#include "cuda/common/cooperative_combine.cuh"
#include "cuda/pipeline/item_queue.cuh"
#include "cuda/sm90/slim_mla/config.hpp"

namespace heedful::sm90::slim_mla {

inline constexpr int kPvWarps = 4;
inline constexpr int kQkWarps = 3;
inline constexpr int kProducerWarp = kPvWarps + kQkWarps;
inline constexpr int kItemWarps = kProducerWarp + 1;  // the warps that work on items: all but the prefetcher
inline constexpr int kPrefetcherWarp = kItemWarps;
inline constexpr int kWarps = kPrefetcherWarp + 1;
inline constexpr int kThreads = kWarps * arch::kWarpThreads;

inline constexpr int kStages = 8;
// More tiles in flight would only queue up, unfairly among the SMs, and delay every other read.
inline constexpr int kTilesInFlight = 3;

// Named barrier 0 belongs to the first kItemWarps warps.
inline constexpr int kEndBarrier = 1;
inline constexpr int kPrefetcherBarrier = 2;
inline constexpr int kQkBarrier = 3;
inline constexpr int kPvBarrier = 4;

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
  Panel prefetched[kTilesInFlight];  // the target of the prefetcher's loads; never read
  Scores score_slices[kStages][kQkWarps][arch::kWarpThreads];
  float acc_absmax[kPvWarps][kRows];  // each row's largest magnitude, to scale an FP16 partial

  StageBarriers barriers[kStages];      // full: producer -> QK warps; empty: each PV warp -> producer
  arch::Barrier scores_ready[kStages];  // each QK thread -> PV warps
  arch::Barrier prefetched_full[kTilesInFlight];

  ItemQueue items;
  gpu::DecodeItem speculated;  // the prefetcher's copy of the first item
  gpu::StreamKRange range;
  gpu::RangeWalk walk;
  gpu::OwnPartials<gpu::kMaxLatentChannels, true> own_partials;

  HEEDFUL_DEVICE void make_next_item(const gpu::DecodeCall& call, int32_t key_grid, gpu::DecodeItem& item) {
    walk.make_next_item<kTileKeys>(call, range, key_grid, item);
  }

  HEEDFUL_DEVICE void init() {
    for (StageBarriers& stage : barriers) stage.init(1, kPvWarps);
    for (arch::Barrier& barrier : scores_ready) barrier.init(kQkWarps * arch::kWarpThreads);
    for (arch::Barrier& barrier : prefetched_full) barrier.init(1);
    own_partials.init();
    items.init(kPvWarps + kQkWarps + 1);
    arch::publish_barriers();
  }
};

}  // namespace heedful::sm90::slim_mla
