// The decode kernel's shared memory, and the barriers through which its warps meet.
#pragma once

#include "cuda/sm90/decode/config.hpp"
#include "cuda/sm90/ring.cuh"

namespace heedful::sm90::decode {

inline constexpr int kWarps = kLoaderWarps + kConsumerWarps;
inline constexpr int kThreads = kWarps * arch::kWarpThreads;
inline constexpr int kConsumerThreads = kConsumerWarps * arch::kWarpThreads;
inline constexpr int kItemSlots = 3;
inline constexpr int32_t kNoMoreItems = -1;  // as WorkItem::sequence

struct Item {
  plan::Part part;
  core::WorkItem work;  // the whole block
  core::Sequence sequence;
  core::TileRange tiles;  // the part's
  int32_t column;
};

// This worker's quanta of a column: start .. end - 1.
struct Stretch {
  int64_t total;   // of the column
  int64_t length;  // of every stretch but the last
  int64_t start;
  int64_t end;
  int64_t sequence_start;  // these three are of a sequence that starts no later
  int32_t sequence;
  plan::SequenceWork work;
};

template <Config kConfig>
struct Shared {
  using Tile = arch::SwizzledTile<kConfig.tile_keys(), kConfig.row_bytes()>;

  Tile k[kConfig.stages()];
  Tile v[kConfig.stages()];
  arch::SwizzledTile<kConfig.most_rows(), 2 * kConfig.dim> q;
  // Each warp's result for an item, as rows of a part.
  alignas(16) float results[kConsumerWarps][kSlabRows][part_row_floats(kConfig.warp_channels())];

  // Loaded: the lanes of the stage's loader. Consumed: kConsumerWarps, shared out among the warps that read it.
  Handover tile_handover[kConfig.stages()];
  // Loaded: one arrival by the first loader. Consumed: one by each warp.
  Handover item_handover[kItemSlots];
  Item items[kItemSlots];
  Stretch stretch;
  int64_t warp_totals[kWarps];

  HEEDFUL_DEVICE void init() {
    for (Handover& handover : tile_handover) handover.init(arch::kWarpThreads, kConsumerWarps);
    for (Handover& handover : item_handover) handover.init(1, kWarps);
    stretch.start = stretch.end = 0;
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
