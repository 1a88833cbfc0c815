// The slim MLA kernel's warps, shared memory and barriers. A tile's "ropes" are its RoPE channels.
#pragma once

#include "cuda/pipeline/item_queue.cuh"
#include "cuda/sm90/slim_mla/config.hpp"
#include "cuda/sparse/landing.cuh"
#include "cuda/sparse/queued_passes.cuh"
#include "cuda/tile/segment_totals.cuh"

namespace heedful::sm90::slim_mla {

inline constexpr int kPvWarps = 4;
inline constexpr int kQkWarps = 3;
inline constexpr int kSoftmaxWarp = kPvWarps + kQkWarps;
inline constexpr int kSchedulerWarp = kSoftmaxWarp + 1;
inline constexpr int kFirstProducerWarp = kSchedulerWarp + 1;
// Under key lists the first producer warps are finders. Gather warps follow, and then those that convert records.
// Records come from DRAM, and need fewer of the first two kinds.
template <Config kConfig>
inline constexpr int kFinders = kConfig.records ? 1 : 2;
template <Config kConfig>
inline constexpr int kFirstGatherer = kFirstProducerWarp + kFinders<kConfig>;
template <Config kConfig>
inline constexpr int kGatherWarps = kConfig.records ? 2 : 4;
template <Config kConfig>
inline constexpr int kFirstConverter = kFirstGatherer<kConfig> + kGatherWarps<kConfig>;
template <Config kConfig>
inline constexpr int kConverters = kConfig.records ? kConfig.tile_keys() / sparse::kRoundRecords : 0;
template <Config kConfig>
inline constexpr int kWarps = kConfig.listed ? kFirstConverter<kConfig> + kConverters<kConfig> : kFirstProducerWarp + 1;
template <Config kConfig>
inline constexpr int kThreads = kWarps<kConfig> * arch::kWarpThreads;

// By these named barriers, the scheduler hands `q_rope` to the last QK warp, and gets it back.
inline constexpr int kRopesReady = 1;
inline constexpr int kRopesTaken = 2;
inline constexpr int kRopeThreads = 2 * arch::kWarpThreads;

template <int kKeys>
using Panel = arch::SwizzledTile<kKeys, 2 * kPanelChannels>;
template <int kKeys>
using Tile = arch::SwizzledTile<kKeys, 2 * (kLatent + kRopeChannels)>;  // its last panel has the ropes
inline constexpr int kLatentPanels = kLatent / kPanelChannels;
static_assert(kRopeChannels == kPanelChannels);

template <int kKeys>
HEEDFUL_DEVICE Panel<kKeys>& panel_of(Tile<kKeys>& tile, int index) {
  return reinterpret_cast<Panel<kKeys>*>(&tile)[index];
}

template <Config kConfig>
inline constexpr int kSegmentTiles = tile::kSegmentKeys / kConfig.tile_keys();

// What each lane of the softmax warp leaves for that lane of the PV warps.
template <int kKeys>
struct ProbNotes {
  using Probs = tile::OperandA<kKeys>;

  uint4 steps[Probs::kSteps][arch::kWarpThreads];
  float2 corrections[arch::kWarpThreads];  // for the accumulator's two rows, before the tile's PV
  core::SoftmaxState states[arch::kWarpThreads][tile::kLaneRows];  // only with a segment's last tile

  template <core::DType kType>
  HEEDFUL_DEVICE void write(const tile::Fragment<kKeys>& scores) {
    Probs probs;
    probs.template round_from<kType>(scores);
#pragma unroll
    for (int step = 0; step < Probs::kSteps; ++step) {
      const auto& words = probs.steps[step];
      steps[step][arch::lane()] = {words[0], words[1], words[2], words[3]};
    }
  }

  HEEDFUL_DEVICE Probs read() const {
    Probs probs;
#pragma unroll
    for (int step = 0; step < Probs::kSteps; ++step) {
      const uint4 words = steps[step][arch::lane()];
      __builtin_memcpy(probs.steps[step], &words, sizeof words);
    }
    return probs;
  }
};

template <Config kConfig>
struct Shared {
  static constexpr int kStages = kConfig.stages();
  static constexpr int kTileKeys = kConfig.tile_keys();
  using Scores = tile::Fragment<kTileKeys>;
  using Landing = sparse::Landing<kTileKeys, 4, kGatherWarps<kConfig>>;

  Tile<kTileKeys> tiles[kStages];
  arch::SwizzledTile<kRows, 2 * kRopeChannels> q_rope;  // only if the kernel applies RoPE
  Scores score_slices[kStages][kQkWarps][arch::kWarpThreads];
  ProbNotes<kTileKeys> probs[kStages];
  [[no_unique_address]] arch::Tiles<Landing, kConfig.records ? 1 : 0> landing;

  StageBarriers barriers[kStages];      // full: producers -> QK warps; empty: each PV warp -> producers
  arch::Barrier scores_ready[kStages];  // each QK thread -> softmax warp
  arch::Barrier probs_ready[kStages];   // each of its threads -> PV warps

  ItemQueue<1, !kConfig.listed> items;
  [[no_unique_address]] arch::Tiles<sparse::ListNotes<kTileKeys>, kConfig.listed ? 1 : 0> lists;

  HEEDFUL_DEVICE void init() {
    // An arrival that follows cp.async passes on no ordinary store, so a warp that gathers arrives once more.
    constexpr int kGathered = kConfig.records ? kConverters<kConfig> : kGatherWarps<kConfig> * (arch::kWarpThreads + 1);
    for (StageBarriers& stage : barriers) stage.init(kConfig.listed ? kGathered : 1, kPvWarps);
    for (arch::Barrier& barrier : scores_ready) barrier.init(kQkWarps * arch::kWarpThreads);
    for (arch::Barrier& barrier : probs_ready) barrier.init(arch::kWarpThreads);
    items.init(kWarps<kConfig>);
    arch::publish_barriers();
  }

  HEEDFUL_DEVICE void init_lists(core::DType cache_type) {
    lists.at->found.init(kFinders<kConfig>, kGatherWarps<kConfig>);
    if constexpr (kConfig.records) landing.at->init(cache_type);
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
    return lists.at->amender(parameters, parameters.call, items.items);
  }
};

}  // namespace heedful::sm90::slim_mla
