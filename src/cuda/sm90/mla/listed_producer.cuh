// The MLA kernel's producer warpgroup under key lists. Three warps gather the keys that the fourth has looked up.
#pragma once

#include "cuda/sm90/mla/producer.cuh"

namespace heedful::sm90::mla {

// This warp runs tiles ahead of the others, so it also has the time to make the items.
template <Config kConfig>
HEEDFUL_DEVICE void find_keys(const ListedParameters& parameters, Shared<kConfig>& shared) {
  sparse::KeyFinder<kTileKeys> finder(parameters, parameters.call, shared.lists.at->found);
  ItemQueueState state;
  for (bool has_item = arch::uniform(shared.items.starts_full()) != 0;; has_item = true) {
    if (arch::comes_first(has_item)) {
      core::WorkItem* const item = shared.items.open(state);
      if (item == nullptr) return;
      finder.find(shared.pass_of(*item), *item);
      shared.items.close(state);
    }
    shared.items.template publish<kTileKeys>(state, parameters.call, 1, shared.item_amender(parameters));
  }
}

template <Config kConfig>
class ListedProducer : Producer<kConfig> {
  using Base = Producer<kConfig>;

 public:
  using Base::Base;

  HEEDFUL_DEVICE void run() {
    const core::ExtraCache& extra = listed().sparsity.extra;
    const core::TileRange rows{warp_ * kWarpKeys, min(kTileKeys - (warp_ * kWarpKeys), kWarpKeys)};
    uint32_t number = 0;
    this->each_tile([&](core::WorkItem& item, int tile) {
      const bool is_extra = sparse::ListedPass::is_in_extra_cache(item, tile);
      const core::CachePlace place =
          shared_.lists.at->found.take(number, rows.first + min(arch::lane(), rows.count - 1));
      if constexpr (kConfig.records) {
        shared_.landing.at->load({number % 2}, warp_, rows, problem_.v.dtype, is_extra ? extra.v : problem_.v, place,
                                 reuse());
      } else {
        gather(rows, is_extra ? extra.v : problem_.v, is_extra ? extra.k : problem_.k, place);
      }
      ++number;
    });
    arch::cp_async_wait_all();
  }

 private:
  using Base::problem_;
  using Base::shared_;
  using Base::warp_;
  static constexpr int kWarpKeys = core::round_up(core::ceil_div(kTileKeys, kListedGatherers), sparse::kRoundRecords);

  HEEDFUL_DEVICE const sparse::Call& listed() const { return static_cast<const ListedParameters&>(this->parameters_); }
  HEEDFUL_DEVICE arch::Reuse reuse() const { return sparse::reuse_of(listed()); }

  HEEDFUL_DEVICE void gather(core::TileRange own, const core::HeadTensor& latents, const core::HeadTensor& ropes,
                             core::CachePlace place) const {
    const tile::GatheredRows<kWarpKeys> rows([&](int) { return place; });
    shared_.wait_for_stage(this->tile_.stage);
    if (arch::lane() < kPvGroups) this->full(arch::lane()).arrive();
    __syncwarp();
    const auto copy_ropes = [&] {
      rows.template copy<typename Shared<kConfig>::Ropes>(ropes, 0, {0, 2 * problem_.shape.dim},
                                                          this->ropes().address(own.first, 0), reuse(), own.count);
    };
    this->gather_16_bit(rows, own, latents, copy_ropes, reuse());
  }
};

}  // namespace heedful::sm90::mla
