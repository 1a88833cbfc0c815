// The slim MLA kernel's warps, shared memory and barriers. A tile's "ropes" are its RoPE channels.
#pragma once

#include "cuda/pipeline/item_queue.cuh"
#include "cuda/sm90/slim_mla/config.hpp"
#include "cuda/sparse/column_lookups.cuh"
#include "cuda/sparse/landed_record.cuh"
#include "cuda/sparse/queued_passes.cuh"

namespace heedful::sm90::slim_mla {

inline constexpr int kPvWarps = 4;
inline constexpr int kQkWarps = 3;
inline constexpr int kSchedulerWarp = kPvWarps + kQkWarps;
inline constexpr int kFirstProducerWarp = kSchedulerWarp + 1;
inline constexpr int kGatherWarps = 8;     // only under key lists
inline constexpr int kRoundsInFlight = 4;  // of a gather warp's records

template <Config kConfig>
inline constexpr int kWarps = kFirstProducerWarp + (kConfig.listed ? kGatherWarps : 1);
template <Config kConfig>
inline constexpr int kThreads = kWarps<kConfig> * arch::kWarpThreads;
// A stage is held while its records are converted, so several warps share that work.
template <Config kConfig>
inline constexpr int kTileWarps = kConfig.records ? kTileKeys / sparse::kWarpRecords : 1;

inline constexpr int kQkBarrier = 1;  // a named barrier

using Scores = tile::Fragment<kTileKeys>;
using Panel = arch::SwizzledTile<kTileKeys, 2 * kPanelChannels>;
using Tile = arch::SwizzledTile<kTileKeys, 2 * (kLatent + kRopeChannels)>;  // its last panel has the ropes
inline constexpr int kTileBytes = sizeof(Tile);
inline constexpr int kLatentPanels = kLatent / kPanelChannels;
static_assert(kRopeChannels == kPanelChannels);

HEEDFUL_DEVICE Panel& panel_of(Tile& tile, int index) { return reinterpret_cast<Panel*>(&tile)[index]; }

// What key lists add to a CTA's shared memory.
template <int kStages>
struct ListNotes {
  sparse::QueuedPasses passes;
  alignas(2) uint8_t seen[kStages][kTileKeys];
};

template <Config kConfig>
struct Shared {
  static constexpr int kStages = kConfig.stages();
  using Rounds = sparse::LandedRecord[kRoundsInFlight][sparse::kWarpRecords];

  Tile tiles[kStages];
  arch::SwizzledTile<kRows, 2 * kRopeChannels> q_rope;
  Scores score_slices[kStages][kQkWarps][arch::kWarpThreads];
  [[no_unique_address]] arch::Tiles<Rounds, kConfig.records ? kGatherWarps : 0> records;

  StageBarriers barriers[kStages];      // full: producers -> QK warps; empty: each PV warp -> producers
  arch::Barrier scores_ready[kStages];  // each QK thread -> PV warps

  ItemQueue<1, !kConfig.listed> items;
  [[no_unique_address]] arch::Tiles<ListNotes<kStages>, kConfig.listed ? 1 : 0> lists;

  HEEDFUL_DEVICE void init() {
    // An arrival that follows cp.async publishes no ordinary store, so a warp that gathers arrives once more.
    constexpr int kWarpArrivals = kConfig.listed && !kConfig.records ? arch::kWarpThreads + 1 : 1;
    for (StageBarriers& stage : barriers) stage.init(kTileWarps<kConfig> * kWarpArrivals, kPvWarps);
    for (arch::Barrier& barrier : scores_ready) barrier.init(kQkWarps * arch::kWarpThreads);
    items.init(kWarps<kConfig>);
    arch::publish_barriers();
  }

  // A whole warp calls this to make an item. While memory is saturated, each dependent read takes microseconds, so it
  // also asks for what the item needs first.
  HEEDFUL_DEVICE void publish(ItemQueueState state, const ParametersOf<kConfig.listed>& parameters) {
    const gpu::Call& call = parameters.call;
    items.template publish<kTileKeys>(state, call, key_grid(parameters), item_amender(parameters));
    const core::WorkItem& next = items.items[state.index()];
    if (arch::uniform(next.sequence) == plan::kNone) return;
    const core::Problem& problem = call.problem;
    if (!kConfig.listed)
      tile::prefetch_pages(problem.batching, next, next.tiles.window.at(0, kTileKeys), arch::lane() * kTileKeys);
    const tile::Row row = gpu::rows_from(call, 0).at(next, arch::lane() % kRows);
    const bool is_latent = arch::lane() < kRows;
    tile::prefetch_row(is_latent ? problem.q_latent : problem.q, gpu::query_place<!kConfig.listed>(call, next, row),
                       row.head, {0, 2 * (is_latent ? problem.shape.dim_v : problem.shape.dim)});
    __syncwarp();
  }

  HEEDFUL_DEVICE void publish_first(const ParametersOf<kConfig.listed>& parameters) {
    items.template publish_first<kTileKeys>(parameters.call, key_grid(parameters), item_amender(parameters));
  }

 private:
  static HEEDFUL_DEVICE int32_t key_grid(const Parameters& parameters) { return parameters.key_grid; }
  static HEEDFUL_DEVICE int32_t key_grid(const ListedParameters&) { return 1; }

  HEEDFUL_DEVICE KeepItem item_amender(const Parameters&) { return {}; }
  HEEDFUL_DEVICE auto item_amender(const ListedParameters& parameters) {
    return [&](core::WorkItem& item) {
      return lists.at->passes.template amend<kTileKeys>(parameters, parameters.call, item, &item - items.items);
    };
  }
};

}  // namespace heedful::sm90::slim_mla
