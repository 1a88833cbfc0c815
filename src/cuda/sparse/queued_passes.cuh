// Key lists in the MLA kernels that have an item queue: a pass beside each item, and a gathering lane's look-ups.
#pragma once

#include "cuda/pipeline/item_queue.cuh"
#include "cuda/sparse/listed_keys.cuh"
#include "cuda/tile/gather.cuh"

namespace heedful::sparse {

class QueuedPasses {
 public:
  // The CTA's first warp calls this, and then makes the first item.
  HEEDFUL_DEVICE void init() {
    if (arch::lane() < kItemStages) passes_[arch::lane()].forget_sequence();
    if (arch::lane() == 0) done_ = 0;
    __syncwarp();
  }

  HEEDFUL_DEVICE const ListedPass& operator[](ptrdiff_t stage) const { return passes_[stage]; }

  // Amends the item in a stage of the queue, as pipeline::KeepItem describes.
  template <int kTileKeys>
  HEEDFUL_DEVICE bool amend(const Call& call, const gpu::Call& scheduled, core::WorkItem& item, ptrdiff_t stage) {
    if (item.sequence == plan::kNone) return true;
    const int32_t next = passes_[stage].take<kTileKeys>(call, scheduled, item, done_);
    if (arch::lane() == 0) done_ = next;
    return next == 0;
  }

 private:
  ListedPass passes_[kItemStages];
  int32_t done_;  // the queries of the scheduled item that earlier passes have taken
};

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
