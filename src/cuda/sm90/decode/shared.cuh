// The decode kernel's shared memory, and the barriers through which its warps meet.
#pragma once

#include "cuda/sm90/decode/config.hpp"
#include "cuda/sm90/ring.cuh"

namespace heedful::sm90::decode {

inline constexpr int kWarps = kLoaderWarps + kConsumerWarps;
inline constexpr int kThreads = kWarps * arch::kWarpThreads;
inline constexpr int kConsumerThreads = kConsumerWarps * arch::kWarpThreads;
inline constexpr int kItemSlots = 3;
inline constexpr int32_t kNotSplit = -1;

// One worker's part of a unit.
struct Item {
  core::WorkItem work;
  core::Sequence sequence;
  core::VisibleKeys checked_keys;  // whose pages and positions this item vouches for
  core::TileRange tiles;           // of work.tiles
  int32_t part_slot;               // or kNotSplit
  int32_t fills_empty_rows;        // those after the sequence's queries
};

// Where a worker's stretch begins. Positions count quanta through all columns.
struct Stretch {
  int64_t length;  // of every worker's but the last
  int64_t offset;  // of the stretch's start, from the start of `sequence`
  int32_t column;
  int32_t sequence;  // at or before the one where it starts
};

template <Config kConfig>
struct Shared {
  static constexpr int kWarpChannels = kConfig.dim / kConfig.channel_warps();
  using Tile = arch::SwizzledTile<kConfig.tile_keys(), kConfig.row_bytes()>;

  Tile k[kConfig.stages()];
  Tile v[kConfig.stages()];
  arch::SwizzledTile<kConfig.most_rows(), 2 * kConfig.dim> q;
  // Each warp's result for an item, as rows of a part.
  alignas(16) float results[kConsumerWarps][kSlabRows][gpu::part_row_floats(kWarpChannels)];

  // Loaded: the lanes of the stage's loader. Consumed: kConsumerWarps, shared out among the warps that read it.
  Handover tile_handover[kConfig.stages()];
  // Loaded: one arrival by the first loader. Consumed: one by each warp.
  Handover item_handover[kItemSlots];
  Item items[kItemSlots];
  Stretch stretch;
  int64_t warp_totals[kWarps];

  HEEDFUL_DEVICE void init_barriers() {
    for (Handover& handover : tile_handover) handover.init(arch::kWarpThreads, kConsumerWarps);
    for (Handover& handover : item_handover) handover.init(1, kWarps);
  }
};

// One warp's way through the items that the first loader publishes.
class ItemReader {
 public:
  // Null after the last.
  template <Config kConfig>
  HEEDFUL_DEVICE const Item* open(Shared<kConfig>& shared) {
    shared.item_handover[cursor_.slot()].loaded.wait(cursor_.parity());
    const Item& item = shared.items[cursor_.slot()];
    return arch::uniform(item.work.sequence) == kNoMoreItems ? nullptr : &item;
  }

  template <Config kConfig>
  HEEDFUL_DEVICE void close(Shared<kConfig>& shared) {
    __syncwarp();
    if (arch::lane() == 0) shared.item_handover[cursor_.slot()].consumed.arrive();
    cursor_.advance();
  }

 private:
  RingCursor<kItemSlots> cursor_;
};

}  // namespace heedful::sm90::decode
