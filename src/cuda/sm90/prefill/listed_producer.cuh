// The prefill kernel's producers under key lists. One warp cannot issue a tile's work in the time of its GEMMs, so two
// look up the keys, two load K and two load V. Each has half of every tile.
#pragma once

#include "cuda/sm90/prefill/producers.cuh"

namespace heedful::sm90::prefill {

template <Config kConfig>
HEEDFUL_DEVICE void find_keys(const Parameters& parameters, Shared<kConfig>& shared) {
  sparse::KeyFinder<kConfig.tile_keys, kListingWarps> finder(static_cast<const ListedParameters&>(parameters),
                                                             parameters.call, *shared.found.at,
                                                             arch::warp() % kListingWarps);
  ItemReader<kConfig> reader;
  arch::pdl_wait();
  for (ListedItem* item = reader.next(shared); item != nullptr; item = reader.next(shared))
    finder.find(item->pass, item->work);
}

template <Config kConfig>
class ListedProducer : Producer<kConfig> {
  using Base = Producer<kConfig>;

 public:
  using Base::Base;

  HEEDFUL_DEVICE void run() {
    arch::pdl_wait();
    if (!has_keys_) arch::pdl_launch_dependents();
    gather(has_keys_ ? this->key_buffers() : this->value_buffers());
  }

 private:
  using Base::has_keys_;
  using Base::problem_;
  static_assert(kConfig.tile_keys == kListingWarps * arch::kWarpThreads);

  template <class Tile, DType kStored>
  HEEDFUL_DEVICE void gather(typename Base::template Buffers<Tile, kStored> buffers) {
    const int first_row = arch::warp() % kListingWarps * arch::kWarpThreads;
    uint32_t number = 0;
    const auto load = [&](const ListedItem& item, int, int, uint32_t stage, uint32_t phase) {
      const core::CachePlace place = this->shared_.found.at->take(number++, first_row + arch::lane());
      StageBarriers& barriers = buffers.barriers[stage];
      barriers.empty.wait(phase ^ 1U);
      tile::GatheredRows<arch::kWarpThreads>([&](int) { return place; })
          .template copy<Tile>(has_keys_ ? problem_.k : problem_.v, item.work.kv_head,
                               {0, 2 * (has_keys_ ? problem_.shape.dim : problem_.shape.dim_v)},
                               buffers.tiles[stage].address(first_row, 0));
      arch::cp_async_wait_all();
      arch::fence_async_proxy();
      __syncwarp();
      if (arch::lane() == 0) barriers.full.arrive();
    };
    this->each_tile(buffers.stages, load, first_row == 0);
  }
};

}  // namespace heedful::sm90::prefill
