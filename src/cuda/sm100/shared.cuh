// The kernel's shared and tensor memory, and the barriers through which its warps meet.
#pragma once

#include "cuda/arch/tcgen05.cuh"
#include "cuda/pipeline/item_queue.cuh"
#include "cuda/sm100/config.hpp"

namespace heedful::sm100 {

using core::DType;

static_assert(kCtas == arch::kPairCtas && kRows == arch::kPairRows);

// A tile is cut into quarters, by halves of its keys and of its latent channels. A block needs both quarters of its own
// keys for QK, and both quarters of its own channels for PV.
inline constexpr int kQuarters = 4;

// The warps, in order.
inline constexpr int kSoftmaxWarps = 4;  // one for every 32 lanes of tensor memory
inline constexpr int kMmaWarp = kSoftmaxWarps;
inline constexpr int kRopeWarp = kMmaWarp + 1;
inline constexpr int kFirstQuarterWarp = kRopeWarp + 1;
inline constexpr int kSchedulerWarp = kFirstQuarterWarp + kQuarters;
inline constexpr int kWarps = kSchedulerWarp + 1;
inline constexpr int kThreads = kWarps * arch::kWarpThreads;

inline constexpr int kLeader = 0;  // the block that issues the products

// Columns of tensor memory. A lane has one row's scores for half of a tile's keys, and its sums for half of the
// channels.
inline constexpr int kScoreBuffers = 2;
inline constexpr int kOutputColumn = kScoreBuffers * kHalfKeys;
static_assert(kOutputColumn + kHalfChannels <= arch::kTensorColumns);

// The unit of loading.
using Subtile = arch::SwizzledTile<kHalfKeys, 2 * arch::kPanelRowBytes>;
// 64 rotary channels, which fill half of it in FP8.
using Ropes = arch::SwizzledTile<kHalfKeys, arch::kPanelRowBytes>;
// A panel for each half of the keys, which again is half full in FP8.
using Probs = arch::SwizzledTile<kCtaRows, kCtas * arch::kPanelRowBytes>;

template <DType kType>
struct Shared {
  static constexpr int kElementBytes = core::element_bytes(kType);
  static constexpr int kSubtileChannels = Subtile::kRowChunks * arch::kChunkBytes / kElementBytes;
  static constexpr int kQuarterSubtiles = kHalfChannels / kSubtileChannels;
  // Slabs are numbered in the order of use: those for QK by channel, then those for PV by half of the keys.
  static constexpr int kFirstValueSubtile = kCtas * kQuarterSubtiles;
  static constexpr int kSubtiles = kQuarters * kQuarterSubtiles;
  static constexpr int kStages = 2 / kElementBytes;  // all that fit; each slab is refilled as soon as it has been used
  using Stage = PipelineState<kStages>;
  using Latents = arch::SwizzledTile<kCtaRows, kLatent * kElementBytes>;

  Subtile subtiles[kStages][kSubtiles];
  Ropes ropes[kStages];
  Latents q_latent;
  Ropes q_rope;
  Probs probs;

  // Loaded: TMA or each lane of the loader, and in the leader the other block's product warp.
  // Consumed: the tensor cores.
  StageBarriers subtile_barriers[kStages][kSubtiles];
  StageBarriers rope_barriers[kStages];
  StageBarriers queries;  // loaded, in the leader: both item warps; consumed: the tensor cores, after an item's last QK
  arch::Barrier scored[kScoreBuffers];  // tensor cores -> softmax warps
  // Both blocks' softmax warps -> the leader: the weights are written, the sums rescaled, and the scores free.
  arch::Barrier probs_ready;
  arch::Barrier summed;  // tensor cores -> softmax warps: PV has ended

  ItemQueue items;
  gpu::StreamKRange range;
  uint32_t tensor_memory;
  float exchange[kSoftmaxWarps * arch::kWarpThreads];  // between the two threads of a row

  HEEDFUL_DEVICE void init(Loading loading) {
    const int producers =
        (loading == Loading::kTma ? 1 : arch::kWarpThreads) + (arch::cluster_rank() == kLeader ? 1 : 0);
    for (int stage = 0; stage < kStages; ++stage) {
      for (StageBarriers& barriers : subtile_barriers[stage]) barriers.init(producers, 1);
      rope_barriers[stage].init(producers, 1);
    }
    queries.init(kCtas, 1);
    for (arch::Barrier& barrier : scored) barrier.init(1);
    probs_ready.init(kCtas * kSoftmaxWarps);
    summed.init(1);
    items.init(kWarps - 1);
    arch::publish_barriers();
  }

  // For every warp but the item warp.
  template <class Work>
  HEEDFUL_DEVICE void each_item(Work work) {
    for (ItemQueue::State cursor;; items.close(cursor)) {
      gpu::DecodeItem* const item = items.open(cursor);
      if (item == nullptr) return;
      work(*item);
    }
  }
};

// A warp's arrival in the leader, after writes to its own block's shared memory that the tensor cores will read.
HEEDFUL_DEVICE void tell_leader(arch::Barrier& barrier) {
  arch::fence_async_proxy();
  __syncwarp();
  if (arch::lane() == 0) barrier.arrive_in_cta(kLeader);
}

// One half of one of an item's tiles.
HEEDFUL_DEVICE core::KeyTile half_of_tile(const gpu::DecodeItem& item, int iteration, int half) {
  const core::KeyTile tile = item.work.tiles.window.at(item.tiles.first + iteration, kTileKeys);
  return {tile.first_key + min(half * kHalfKeys, tile.keys.end - tile.first_key), tile.keys};
}

HEEDFUL_DEVICE tile::WarpRows rows_of_cta(const gpu::DecodeCall& call) {
  return gpu::rows_from(call, arch::cluster_rank() * kCtaRows);
}

}  // namespace heedful::sm100
