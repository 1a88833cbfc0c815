// The prefill kernel's producer warps under key lists. Two load K and two V, since one warp cannot issue a tile's
// copies in the time of its GEMMs. Each looks up its half of a tile's keys while the tile before is on its way.
#pragma once

#include "cuda/sm90/prefill/producers.cuh"

namespace heedful::sm90::prefill {

template <Config kConfig, bool kKeys>
class ListedProducer : Producer<kConfig, kKeys> {
  using Base = Producer<kConfig, kKeys>;

 public:
  using Base::Base;

  HEEDFUL_DEVICE void run() {
    arch::pdl_wait();
    if (!kKeys) arch::pdl_launch_dependents();
    if constexpr (kKeys) {
      fill(shared_.k, shared_.k_barriers);
    } else {
      fill(shared_.v, shared_.v_barriers);
    }
  }

 private:
  using Base::problem_;
  using Base::shared_;
  using Rows = tile::GatheredRows<arch::kWarpThreads>;
  static_assert(kConfig.tile_keys == kListingWarps * arch::kWarpThreads);

  struct Key {
    core::CachePlace place;
    uint32_t members;
  };

  static HEEDFUL_DEVICE int own_column() { return static_cast<int>(threadIdx.x % kConfig.tile_keys); }

  HEEDFUL_DEVICE void fetch_entry(const ItemOf<kConfig>& item, int tile) {
    const core::KeyTile keys = item.work.tiles.at(tile, kConfig.tile_keys);
    if (keys.holds(own_column())) entry_ = item.pass.fetch(false, keys.first_key + own_column());
  }

  HEEDFUL_DEVICE Key look_up(ItemOf<kConfig>& item, int tile) {
    if (tile == 0) fetch_entry(item, 0);
    const core::KeyTile keys = item.work.tiles.at(tile, kConfig.tile_keys);
    const auto& listed = static_cast<const ListedParameters&>(this->parameters_);
    sparse::ListedKey key;
    if (keys.holds(own_column())) key = item.pass.find(listed, item.work, false, keys.first_key + own_column(), entry_);
    if (tile + 1 < item.tiles) fetch_entry(item, tile + 1);
    this->report(item.work, key.fault);
    return {key.members != 0 ? key.place : core::CachePlace{Rows::kNowhere, 0}, key.members};
  }

  template <class Tile, int kStages>
  HEEDFUL_DEVICE void fill(Tile (&tiles)[kStages], StageBarriers (&stage_barriers)[kStages]) {
    const int first_row = arch::warp() % kListingWarps * arch::kWarpThreads;
    Key key{};
    const auto load = [&](ItemOf<kConfig>& item, int tile, int count, PipelineState<kStages> stage) {
      if (tile == 0) key = look_up(item, 0);
      StageBarriers& barriers = stage_barriers[stage.index()];
      barriers.empty.wait(stage.phase() ^ 1U);
      Rows([&](int) { return key.place; })
          .template copy<Tile>(kKeys ? problem_.k : problem_.v, item.work.kv_head,
                               {0, 2 * (kKeys ? problem_.shape.dim : problem_.shape.dim_v)},
                               tiles[stage.index()].address(first_row, 0));
      if constexpr (kKeys) {
        shared_.seen.at[stage.steps].template write<uint32_t>(first_row, key.members, item.pass.queries());
      }
      if (tile + 1 < count) key = look_up(item, tile + 1);
      arch::cp_async_wait_all();
      arch::fence_async_proxy();
      __syncwarp();
      if (arch::lane() == 0) barriers.full.arrive();
    };
    this->template each_tile<kStages>(load, first_row == 0);
  }

  int32_t entry_ = 0;  // of this lane's key in the next look-up
};

}  // namespace heedful::sm90::prefill
