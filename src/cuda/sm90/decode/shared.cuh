// The decode kernel's shared memory, and the barriers through which its warps meet.
#pragma once

#include <type_traits>
#include <variant>

#include "cuda/common/merge_together.cuh"
#include "cuda/pipeline/item_ring.cuh"
#include "cuda/sm90/decode/config.hpp"

namespace heedful::sm90::decode {

inline constexpr int kWarps = kLoaderWarps + kConsumerWarps;
inline constexpr int kThreads = kWarps * arch::kWarpThreads;
inline constexpr int kConsumerThreads = kConsumerWarps * arch::kWarpThreads;

template <Config kConfig>
struct Shared {
  using Tile = arch::SwizzledTile<kConfig.tile_keys(), kConfig.row_bytes()>;

  Tile k[kConfig.stages()];
  Tile v[kConfig.stages()];
  arch::SwizzledTile<kConfig.most_rows(), 2 * kConfig.dim> q;
  // Each warp's result for an item, and until then its share of a tile's scores.
  gpu::WarpResult<kConfig.warp_channels()> results[kConsumerWarps][kSlabRows];

  // Loaded: the lanes of the stage's loader. Consumed: kConsumerWarps, shared out among the warps that read it.
  Handover tile_handover[kConfig.stages()];
  ItemRing items;
  arch::Barrier appended[ItemRing::kSlots];  // one consumer -> loaders, where the kernel appends
  gpu::Stretch stretch;
  gpu::StretchWalk walk;
  std::conditional_t<kConfig.merges_together, gpu::OwnParts<kConfig.dim, false>, std::monostate> own_parts;

  HEEDFUL_DEVICE void cut_next(const gpu::DecodeCall& call, gpu::DecodeItem& item) {
    walk.cut_next<kConfig.tile_keys()>(call, stretch, 1, item);
  }

  HEEDFUL_DEVICE void init() {
    for (Handover& handover : tile_handover) handover.init(arch::kWarpThreads, kConsumerWarps * kArrivingLanes);
    items.init(kWarps);
    if constexpr (kConfig.appends()) {
      for (arch::Barrier& barrier : appended) barrier.init(1);
    }
    if constexpr (kConfig.merges_together) own_parts.init();
  }
};

}  // namespace heedful::sm90::decode
