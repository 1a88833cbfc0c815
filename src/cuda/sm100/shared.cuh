// The kernel's warp roles, its shared and tensor memory, and the barriers between its warps.
#pragma once

#include "cuda/arch/tcgen05.cuh"
#include "cuda/pipeline/item_queue.cuh"
#include "cuda/sm100/config.hpp"

namespace heedful::sm100 {

using core::DType;

static_assert(kCtas == arch::kClusterCtas && kRows == arch::kClusterRows);

// A tile of latents has four quarters: two halves of its keys by two halves of its channels. A CTA needs both quarters
// of its own keys for QK, and both quarters of its own channels for PV.
inline constexpr int kQuarters = 4;

// The warps, in order: softmax, MMA, five producers (the RoPE channels and each quarter), and the scheduler.
inline constexpr int kSoftmaxWarps = 4;  // one for every 32 lanes of tensor memory
inline constexpr int kMmaWarp = kSoftmaxWarps;
inline constexpr int kRopeWarp = kMmaWarp + 1;
inline constexpr int kFirstQuarterWarp = kRopeWarp + 1;
inline constexpr int kSchedulerWarp = kFirstQuarterWarp + kQuarters;
inline constexpr int kWarps = kSchedulerWarp + 1;
inline constexpr int kThreads = kWarps * arch::kWarpThreads;

inline constexpr int kLeader = 0;  // the CTA that issues the MMAs

// Tensor memory's columns hold two buffers of scores, then the accumulator. A lane has one row's scores for half of a
// tile's keys, and its accumulator for half of the channels.
inline constexpr int kScoreBuffers = 2;
inline constexpr int kOutputColumn = kScoreBuffers * kHalfKeys;
static_assert(kOutputColumn + kHalfChannels <= arch::kTensorColumns);

// A quarter is loaded and released in subtiles, each 256 bytes of 64 keys.
using Subtile = arch::SwizzledTile<kHalfKeys, 2 * arch::kPanelRowBytes>;
// This holds 64 RoPE channels, which fill half of it in FP8.
using Ropes = arch::SwizzledTile<kHalfKeys, arch::kPanelRowBytes>;
// P has a panel for each half of the keys, which again is half full in FP8.
using Probs = arch::SwizzledTile<kCtaRows, kCtas * arch::kPanelRowBytes>;

template <DType kType>
struct Shared {
  static constexpr int kElementBytes = core::element_bytes(kType);
  static constexpr int kSubtileChannels = Subtile::kRowChunks * arch::kChunkBytes / kElementBytes;
  static constexpr int kQuarterSubtiles = kHalfChannels / kSubtileChannels;
  // Subtiles are numbered in the order of use: those for QK by channel, then those for PV by half of the keys.
  static constexpr int kFirstValueSubtile = kCtas * kQuarterSubtiles;
  static constexpr int kSubtiles = kQuarters * kQuarterSubtiles;
  static constexpr int kStages = 2 / kElementBytes;  // all that fit; each subtile is refilled as soon as it is used
  using Stage = PipelineState<kStages>;
  using Latents = arch::SwizzledTile<kCtaRows, kLatent * kElementBytes>;

  Subtile subtiles[kStages][kSubtiles];
  Ropes ropes[kStages];
  Latents q_latent;
  Ropes q_rope;
  Probs probs;

  // On `full` arrive TMA or each lane of the producer, and in the leader also the other CTA's MMA warp. On `empty`
  // arrive the tensor cores.
  StageBarriers subtile_barriers[kStages][kSubtiles];
  StageBarriers rope_barriers[kStages];
  // On the leader's `full` arrive both scheduler warps; on `empty`, the tensor cores after an item's last QK.
  StageBarriers queries;
  arch::Barrier qk_done[kScoreBuffers];  // tensor cores -> softmax warps
  // Both CTAs' softmax warps -> the leader: P is written, the accumulator rescaled, and the scores' buffer free.
  arch::Barrier probs_ready;
  arch::Barrier pv_done;  // tensor cores -> softmax warps

  ItemQueue<kCtas, false> items;
  uint32_t tensor_memory;
  float exchange[kSoftmaxWarps * arch::kWarpThreads];  // between the two threads of a row

  HEEDFUL_DEVICE void init(Loading loading) {
    const int full_arrivals =
        (loading == Loading::kTma ? 1 : arch::kWarpThreads) + (arch::cluster_rank() == kLeader ? 1 : 0);
    for (int stage = 0; stage < kStages; ++stage) {
      for (StageBarriers& barriers : subtile_barriers[stage]) barriers.init(full_arrivals, 1);
      rope_barriers[stage].init(full_arrivals, 1);
    }
    queries.init(kCtas, 1);
    for (arch::Barrier& barrier : qk_done) barrier.init(1);
    probs_ready.init(kCtas * kSoftmaxWarps);
    pv_done.init(1);
    items.init(kWarps - 1);
    items.cursor = gpu::ChainCursor<kCtas>::start();
    arch::publish_barriers();
  }
};

// Arrives for a warp on the leader's barrier, after writes to its own CTA's shared memory that MMAs will read.
HEEDFUL_DEVICE void arrive_in_leader(arch::Barrier& barrier) {
  arch::fence_async_proxy();
  __syncwarp();
  if (arch::lane() == 0) barrier.arrive_in_cta(kLeader);
}

// Returns one half of the keys of the item's tile number `iteration`.
HEEDFUL_DEVICE core::KeyTile half_of_tile(const core::WorkItem& item, int iteration, int half) {
  const core::KeyTile tile = item.tiles.window.at(iteration, kTileKeys);
  return {tile.first_key + min(half * kHalfKeys, tile.keys.end - tile.first_key), tile.keys};
}

HEEDFUL_DEVICE tile::WarpRows rows_of_cta(const gpu::Call& call) {
  return gpu::rows_from(call, arch::cluster_rank() * kCtaRows);
}

}  // namespace heedful::sm100
