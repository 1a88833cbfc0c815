// The prefill kernel's producers under key lists. One warp cannot issue a tile's work in the time of its GEMMs, so two
// look up the keys, two load K and two load V. Each has half of every tile.
#pragma once

#include "cuda/sm90/prefill/producers.cuh"

namespace heedful::sm90::prefill {

template <Config kConfig>
HEEDFUL_DEVICE void look_up_keys(const Parameters& parameters, Shared<kConfig>& shared) {
  const auto& listed = static_cast<const ListedParameters&>(parameters);
  sparse::ColumnLookups<kConfig.tile_keys, 1> lookups;
  ItemReader<kConfig> reader;
  PipelineState<kFoundStages> stage;
  arch::pdl_wait();
  for (ListedItem* item = reader.next(shared); item != nullptr; item = reader.next(shared)) {
    const int tiles = arch::uniform(item->tiles);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, stage.advance()) {
      const sparse::GatheredKey key = lookups.at(listed, parameters.call, item->pass, item->work, tile,
                                                 static_cast<int>(threadIdx.x % kConfig.tile_keys), tile == 0);
      FoundKeys& found = shared.found.at[stage.index()][arch::warp() % kListingWarps];
      found.barriers.empty.wait(stage.phase() ^ 1U);
      found.keys[arch::lane()] = key;
      found.barriers.full.arrive();
    }
  }
}

template <Config kConfig, bool kKeys>
class ListedProducer : Producer<kConfig> {
  using Base = Producer<kConfig>;

 public:
  HEEDFUL_DEVICE ListedProducer(const Parameters& parameters, Shared<kConfig>& shared)
      : Base(parameters, shared, kKeys) {}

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

  template <class Tile, int kStages>
  HEEDFUL_DEVICE void fill(Tile (&tiles)[kStages], StageBarriers (&stage_barriers)[kStages]) {
    const int half = arch::warp() % kListingWarps;
    const int first_row = half * arch::kWarpThreads;
    PipelineState<kFoundStages> found_stage;
    const auto load = [&](const ListedItem& item, int, int, uint32_t stage, uint32_t phase) {
      FoundKeys& found = shared_.found.at[found_stage.index()][half];
      found.barriers.full.wait(found_stage.phase());
      const sparse::GatheredKey key = found.keys[arch::lane()];
      found.barriers.empty.arrive();
      found_stage.advance();
      StageBarriers& barriers = stage_barriers[stage];
      barriers.empty.wait(phase ^ 1U);
      Rows([&](int) { return key.place; })
          .template copy<Tile>(kKeys ? problem_.k : problem_.v, item.work.kv_head,
                               {0, 2 * (kKeys ? problem_.shape.dim : problem_.shape.dim_v)},
                               tiles[stage].address(first_row, 0));
      if constexpr (kKeys) {
        shared_.seen.at[stage + (phase * kStages)].template write<uint32_t>(first_row, key.members,
                                                                            item.pass.queries());
      }
      arch::cp_async_wait_all();
      arch::fence_async_proxy();
      __syncwarp();
      if (arch::lane() == 0) barriers.full.arrive();
    };
    this->each_tile(kStages, load, half == 0);
  }
};

}  // namespace heedful::sm90::prefill
