// How a warp of a Hopper kernel looks up listed keys ahead of their loads, with a lane for each.
#pragma once

#include "cuda/sparse/listed_keys.cuh"
#include "cuda/tile/gather.cuh"

namespace heedful::sparse {

struct GatheredKey {
  core::CachePlace place;  // nowhere, if no query sees it
  uint32_t members;

  // A whole warp calls this.
  HEEDFUL_DEVICE core::CachePlace place_in(int lane) const {
    return {__shfl_sync(arch::kAllLanes, place.outer, lane), __shfl_sync(arch::kAllLanes, place.token, lane)};
  }
};

// A lane's look-ups in one column of every kStep-th tile. Each fetches the next one's entry, to hide a trip to L2.
template <int kTileKeys, int kStep>
class ColumnLookups {
 public:
  // A whole warp calls this. The tile need not exist.
  HEEDFUL_DEVICE GatheredKey at(const Call& call, const gpu::Call& scheduled, const ListedPass& pass,
                                core::WorkItem& item, int tile, int column, bool is_first) {
    const auto fetch = [&](int own) {
      return own < item.tiles.count() ? pass.fetch(ListedPass::is_in_extra_cache(item, own),
                                                   item.tiles.at(own, kTileKeys).first_key + column)
                                      : 0;
    };
    if (is_first) entry_ = fetch(tile);
    const core::KeyTile keys = item.tiles.at(tile, kTileKeys);
    ListedKey key;
    if (tile < item.tiles.count() && keys.holds(column)) {
      key = pass.find(call, item, ListedPass::is_in_extra_cache(item, tile), keys.first_key + column, entry_);
    }
    entry_ = fetch(tile + kStep);
    gpu::poison(scheduled, item, key.fault);
    return {key.members != 0 ? key.place : core::CachePlace{tile::GatheredRows<1>::kNowhere, 0}, key.members};
  }

 private:
  int32_t entry_ = 0;
};

}  // namespace heedful::sparse
