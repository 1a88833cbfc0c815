// The kernel's shared and tensor memory, and the barriers through which its warps meet.
#pragma once

#include "cuda/arch/tcgen05.cuh"
#include "cuda/pipeline/item_ring.cuh"
#include "cuda/sm100/config.hpp"

namespace heedful::sm100 {

using core::DType;

static_assert(kBlocks == arch::kPairBlocks && kRows == arch::kPairRows);

// A tile is cut into quarters, by halves of its keys and of its latent channels. A block needs both quarters of its own
// keys for QK, and both quarters of its own channels for PV.
inline constexpr int kQuarters = 4;

// The warps, in order.
inline constexpr int kSoftmaxWarps = 4;  // one for every 32 lanes of tensor memory
inline constexpr int kProductWarp = kSoftmaxWarps;
inline constexpr int kRopeWarp = kProductWarp + 1;
inline constexpr int kFirstQuarterWarp = kRopeWarp + 1;
inline constexpr int kItemWarp = kFirstQuarterWarp + kQuarters;
inline constexpr int kWarps = kItemWarp + 1;
inline constexpr int kThreads = kWarps * arch::kWarpThreads;

inline constexpr int kLeader = 0;  // the block that issues the products

// Columns of tensor memory. A lane has one row's scores for half of a tile's keys, and its sums for half of the
// channels.
inline constexpr int kScoreBuffers = 2;
inline constexpr int kOutputColumn = kScoreBuffers * kHalfKeys;
static_assert(kOutputColumn + kHalfChannels <= arch::kTensorColumns);

// The unit of loading.
using Slab = arch::SwizzledTile<kHalfKeys, 2 * arch::kPanelRowBytes>;
// 64 rotary channels, which fill half of it in FP8.
using Ropes = arch::SwizzledTile<kHalfKeys, arch::kPanelRowBytes>;
// A panel for each half of the keys, which again is half full in FP8.
using Weights = arch::SwizzledTile<kBlockRows, kBlocks * arch::kPanelRowBytes>;

template <DType kType>
struct Shared {
  static constexpr int kElementBytes = core::element_bytes(kType);
  static constexpr int kSlabChannels = Slab::kRowChunks * arch::kChunkBytes / kElementBytes;
  static constexpr int kQuarterSlabs = kHalfChannels / kSlabChannels;
  // Slabs are numbered in the order of use: those for QK by channel, then those for PV by half of the keys.
  static constexpr int kFirstValueSlab = kBlocks * kQuarterSlabs;
  static constexpr int kSlabs = kQuarters * kQuarterSlabs;
  static constexpr int kStages = 2 / kElementBytes;  // all that fit; each slab is refilled as soon as it has been used
  using Stage = RingCursor<kStages>;
  using Latents = arch::SwizzledTile<kBlockRows, kLatent * kElementBytes>;

  Slab slabs[kStages][kSlabs];
  Ropes ropes[kStages];
  Latents q_latent;
  Ropes q_rope;
  Weights weights;

  // Loaded: the copy engine or each lane of the loader, and in the leader the other block's product warp.
  // Consumed: the tensor cores.
  Handover slab_handovers[kStages][kSlabs];
  Handover rope_handovers[kStages];
  Handover queries;  // loaded, in the leader: both item warps; consumed: the tensor cores, after an item's last QK
  arch::Barrier scored[kScoreBuffers];  // tensor cores -> softmax warps
  // Both blocks' softmax warps -> the leader: the weights are written, the sums rescaled, and the scores free.
  arch::Barrier weighted;
  arch::Barrier summed;  // tensor cores -> softmax warps: PV has ended

  ItemRing items;
  gpu::Stretch stretch;
  uint32_t tensor_memory;
  float exchange[kSoftmaxWarps * arch::kWarpThreads];  // between the two threads of a row

  HEEDFUL_DEVICE void init(Loading loading) {
    const int loaders =
        (loading == Loading::kBoxes ? 1 : arch::kWarpThreads) + (arch::cluster_rank() == kLeader ? 1 : 0);
    for (int stage = 0; stage < kStages; ++stage) {
      for (Handover& handover : slab_handovers[stage]) handover.init(loaders, 1);
      rope_handovers[stage].init(loaders, 1);
    }
    queries.init(kBlocks, 1);
    for (arch::Barrier& barrier : scored) barrier.init(1);
    weighted.init(kBlocks * kSoftmaxWarps);
    summed.init(1);
    items.init(kWarps - 1);
    arch::publish_barriers();
  }

  // For every warp but the item warp.
  template <class Work>
  HEEDFUL_DEVICE void each_item(Work work) {
    for (ItemRing::Cursor cursor;; items.close(cursor)) {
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
  if (arch::lane() == 0) barrier.arrive_in_block(kLeader);
}

// One half of one of an item's tiles.
HEEDFUL_DEVICE core::KeyTile half_of_tile(const gpu::DecodeItem& item, int turn, int half) {
  const core::KeyTile tile = item.work.tiles.window.at(item.tiles.first + turn, kTileKeys);
  return {tile.first_key + min(half * kHalfKeys, tile.keys.end - tile.first_key), tile.keys};
}

HEEDFUL_DEVICE tile::WarpRows rows_of_block(const gpu::DecodeCall& call) {
  return gpu::rows_from(call, arch::cluster_rank() * kBlockRows);
}

}  // namespace heedful::sm100
