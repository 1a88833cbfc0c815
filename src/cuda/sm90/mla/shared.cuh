// The MLA kernel's shared memory and barriers. A tile's "halves" are the two halves of its latent channels, and its
// "ropes" are its RoPE channels.
#pragma once

#include "cuda/pipeline/item_queue.cuh"
#include "cuda/sm90/mla/config.hpp"
#include "cuda/sparse/landing.cuh"
#include "cuda/sparse/queued_passes.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/segment_totals.cuh"

namespace heedful::sm90::mla {

using arch::kWarpgroupThreads;
using arch::kWarpgroupWarps;
using core::DType;

inline constexpr int kPvGroups = 2;  // PV warpgroups
inline constexpr int kWarps = (2 + kPvGroups) * kWarpgroupWarps;
inline constexpr int kThreads = kWarps * arch::kWarpThreads;
inline constexpr int kTmaWarps = 3;  // warps that issue TMA: one for each half, and one for the ropes
inline constexpr int kListedGatherers = kTmaWarps;
// An item's segments count back from its last tile, so that the number of tiles left tells where a segment ends.
inline constexpr int kSegmentTiles = tile::kSegmentKeys / kTileKeys;

template <int kLatent>
struct Fp8Stage {
  static constexpr int kKeys = kTileKeys / 2;

  arch::SwizzledTile<kKeys, kLatent / kPvGroups> halves[kPvGroups];
  arch::SwizzledTile<kKeys, kRopeChannels> ropes;
};

// The pipeline state of the FP8 stages. Two sets of warps take the stages alternately, and so share them if their
// number is odd. A barrier tells only odd phases from even ones, so each stage has two pairs of barriers: each pair
// then serves one set of warps, which sees its every phase.
template <int kStages>
struct Fp8State {
  PipelineState<2 * kStages> barrier;

  HEEDFUL_DEVICE uint32_t stage() const { return barrier.index() % kStages; }
  HEEDFUL_DEVICE Fp8State moved(int steps) const { return {barrier.advanced((4 * kStages) + steps)}; }
};

// A tile's pipeline state: its stage, and the buffers of its halves.
template <Config kConfig>
struct TileState {
  PipelineState<kConfig.stages()> stage;
  uint32_t first_half = 0;  // needed only with an odd number of buffers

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

// What the QK warpgroup works out about an item, for itself and for the PV warpgroups.
struct ItemNotes {
  tile::ScoreScale scale;
  // Until the last QK, these undo the scaling of BF16 queries into FP16's range. Afterwards they scale the output.
  float row_factors[kRows];
  core::SoftmaxState states[kRows];  // the result of the latest finished segment
};

// An item's Q comes through the pipeline too, as a tile before the first tile of keys. Only the QK warpgroup reads it,
// and so it arrives on `empty` in the PV warpgroups' place.
template <Config kConfig>
struct Shared {
  static constexpr int kHalfChannels = kConfig.latent / kPvGroups;
  // These channels of Q are in the QK warpgroup's registers. With lists, the producer needs some of those.
  static constexpr int kHeldChannels = core::min(kConfig.latent, kConfig.listed ? 320 : 384);
  static constexpr int kTailChannels = kConfig.latent - kHeldChannels;
  static constexpr int kFp8Stages = core::max(kConfig.fp8_stages, 1);
  using Half = arch::SwizzledTile<kTileKeys, 2 * kHalfChannels>;
  using Ropes = arch::SwizzledTile<kTileKeys, 2 * kRopeChannels>;
  using QueryTail = arch::SwizzledTile<kRows, 2 * core::max(kTailChannels, kRopeChannels)>;

  Half halves[kConfig.halves];
  Ropes ropes[kConfig.stages()];  // after QK, P overwrites the ropes, which it fills exactly
  Ropes q_rope;
  QueryTail q_tail;  // the channels of Q that do not fit in registers
  [[no_unique_address]] arch::Tiles<Fp8Stage<kConfig.latent>, kConfig.fp8_stages> fp8;
  [[no_unique_address]] arch::Tiles<sparse::Landing<kTileKeys, 1, kListedGatherers>, kConfig.records ? 1 : 0> landing;
  // The factors that rescale the accumulator of each quad's two rows, before a tile's PV.
  float2 corrections[kConfig.stages()][kRows / tile::kLaneRows];

  // Each half has its own barriers, and the ropes use the second half's.
  arch::Barrier full[kConfig.stages()][kPvGroups];         // producers, or FP8's converters -> QK warpgroup
  arch::Barrier probs_ready[kConfig.stages()][kPvGroups];  // each QK thread -> PV warpgroup: P and corrections
  arch::Barrier empty[kConfig.stages()][kPvGroups];        // each PV warp, in each CTA of a cluster -> producers
  // `full` counts each thread of two producer warps, and `empty` two warps of each PV warpgroup.
  StageBarriers fp8_barriers[2 * kFp8Stages];

  ItemQueue<1, !kConfig.listed> items;
  ItemNotes notes[kItemStages];
  [[no_unique_address]] arch::Tiles<sparse::ListNotes<kTileKeys>, kConfig.listed ? 1 : 0> lists;

  HEEDFUL_DEVICE auto& pass_of(const core::WorkItem& item) { return lists.at->passes[&item - items.items]; }

  // Returns what the item queue must do to each item.
  HEEDFUL_DEVICE auto item_amender(const Parameters& parameters) {
    if constexpr (kConfig.listed) {
      return lists.at->amender(static_cast<const ListedParameters&>(parameters), parameters.call, items.items);
    } else {
      return KeepItem{};
    }
  }

  // `full` counts the PV warps that convert, or every thread that gathers, or the TMA warps.
  static HEEDFUL_DEVICE int full_arrivals(const Parameters& parameters, int half) {
    if (kConfig.fp8_cache) return kWarpgroupWarps;
    if (kConfig.records) return kPvGroups * kWarpgroupWarps;
    // An arrival that follows cp.async passes on no ordinary store, so each warp arrives once more, for the finder's.
    if (kConfig.listed) return kListedGatherers * (arch::kWarpThreads + 1);
    return parameters.gathers ? kWarpgroupThreads : 1 + half;
  }

  // Waits until a stage's barriers, its ropes, and any half that is not late (see Config::halves) are free.
  HEEDFUL_DEVICE void wait_for_stage(PipelineState<kConfig.stages()> stage) {
    for (arch::Barrier& barrier : empty[stage.index()]) barrier.wait(stage.phase() ^ 1U);
  }

  HEEDFUL_DEVICE void init(const Parameters& parameters) {
    for (int stage = 0; stage < kConfig.stages(); ++stage) {
      for (int half = 0; half < kPvGroups; ++half) {
        full[stage][half].init(full_arrivals(parameters, half));
        probs_ready[stage][half].init(kWarpgroupThreads);
        empty[stage][half].init(parameters.cluster * kWarpgroupWarps);
      }
    }
    if constexpr (kConfig.fp8_cache) {
      for (StageBarriers& barriers : fp8_barriers)
        barriers.init(kWarpgroupThreads / 2, kPvGroups * kWarpgroupWarps / 2);
    }
    items.init(kWarps);
    arch::publish_barriers();
  }

  HEEDFUL_DEVICE void init_lists(const Parameters& parameters) {
    lists.at->found.init(1, kListedGatherers);
    if constexpr (kConfig.records) landing.at->init(parameters.call.problem.v.dtype);
    arch::publish_barriers();
  }
};

}  // namespace heedful::sm90::mla
