// The decode kernel's shared memory and barriers.
#pragma once

#include <type_traits>
#include <variant>

#include "cuda/common/cooperative_combine.cuh"
#include "cuda/pipeline/item_queue.cuh"
#include "cuda/sm90/decode/config.hpp"

namespace heedful::sm90::decode {

inline constexpr int kWarps = kProducerWarps + kConsumerWarps;
inline constexpr int kThreads = kWarps * arch::kWarpThreads;
inline constexpr int kConsumerThreads = kConsumerWarps * arch::kWarpThreads;

template <Config kConfig>
struct Shared {
  using Tile = arch::SwizzledTile<kConfig.tile_keys(), kConfig.row_bytes()>;

  Tile k[kConfig.stages()];
  Tile v[kConfig.stages()];
  arch::SwizzledTile<kConfig.max_rows(), 2 * kConfig.dim> q;
  // Each warp's result for an item. Until the item ends, the space holds the warp's slice of a tile's scores.
  gpu::WarpResult<kConfig.warp_channels()> results[kConsumerWarps][kMTileRows];

  // `full` counts the lanes of the stage's producer. `empty` counts kConsumerWarps, divided among the stage's readers.
  StageBarriers tile_barriers[kConfig.stages()];
  ItemQueue items;
  arch::Barrier appended[ItemQueue::kStages];  // one consumer -> producers: the item's new keys are in the cache
  gpu::StreamKRange range;
  gpu::RangeWalk walk;
  std::conditional_t<kConfig.cooperative_combine, gpu::OwnPartials<kConfig.dim, false>, std::monostate> own_partials;

  HEEDFUL_DEVICE void make_next_item(const gpu::DecodeCall& call, gpu::DecodeItem& item) {
    walk.make_next_item<kConfig.tile_keys()>(call, range, 1, item);
  }

  HEEDFUL_DEVICE void init() {
    for (StageBarriers& barriers : tile_barriers) barriers.init(arch::kWarpThreads, kConsumerWarps * kArrivingLanes);
    items.init(kWarps);
    if constexpr (kConfig.appends()) {
      for (arch::Barrier& barrier : appended) barrier.init(1);
    }
    if constexpr (kConfig.cooperative_combine) own_partials.init();
  }
};

}  // namespace heedful::sm90::decode
