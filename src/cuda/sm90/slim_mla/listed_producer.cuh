// One of the slim MLA kernel's producer warps under key lists. It looks keys up, gathers them, or converts records.
#pragma once

#include "cuda/sm90/slim_mla/shared.cuh"

namespace heedful::sm90::slim_mla {

template <Config kConfig>
class ListedProducer {
 public:
  HEEDFUL_DEVICE ListedProducer(const ListedParameters& parameters, Shared<kConfig>& shared)
      : parameters_(parameters), problem_(parameters.call.problem), shared_(shared) {}

  HEEDFUL_DEVICE void run(int warp) {
    if (arch::comes_first(warp < kFirstGatherer<kConfig>)) {
      sparse::KeyFinder<kTileKeys, kFinders<kConfig>> finder(parameters_, parameters_.call, shared_.lists.at->found,
                                                             warp - kFirstProducerWarp);
      shared_.items.each(
          [&](core::WorkItem& item) { finder.find(shared_.lists.at->passes[&item - shared_.items.items], item); });
    } else if (arch::comes_first(warp < kFirstConverter<kConfig>)) {
      gpu::wait_for_cache(parameters_.call);
      each_tile([&](bool is_extra) { gather(warp - kFirstGatherer<kConfig>, is_extra); });
      arch::cp_async_wait_all();
    } else if constexpr (kConfig.records) {
      each_tile([&](bool) { convert(warp - kFirstConverter<kConfig>); });
    }
  }

 private:
  static constexpr int kTileKeys = kConfig.tile_keys();
  static constexpr int kWarpKeys = kTileKeys / kGatherWarps<kConfig>;
  using Keys = Tile<kTileKeys>;

  template <class Work>
  HEEDFUL_DEVICE void each_tile(Work work) {
    shared_.items.each([&](const core::WorkItem& item) {
      const int tiles = arch::uniform(item.tiles.count());
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile, ++number_, stage_.advance(), landed_.advance())
        work(sparse::ListedPass::is_in_extra_cache(item, tile));
    });
  }

  HEEDFUL_DEVICE Keys& take_stage() const {
    shared_.barriers[stage_.index()].empty.wait(stage_.phase() ^ 1U);
    return shared_.tiles[stage_.index()];
  }

  HEEDFUL_DEVICE void publish_stage() const {
    if (arch::elect_one()) shared_.barriers[stage_.index()].full.arrive();
    __syncwarp();
  }

  HEEDFUL_DEVICE void gather(int gatherer, bool is_extra) const {
    const core::ExtraCache& extra = parameters_.sparsity.extra;
    const core::HeadTensor& latents = is_extra ? extra.v : problem_.v;
    const arch::Reuse reuse = sparse::reuse_of(parameters_);
    const int first_row = gatherer * kWarpKeys;
    const core::CachePlace place = shared_.lists.at->found.take(number_, first_row + (arch::lane() % kWarpKeys));
    if constexpr (kConfig.records) {
      shared_.landing.at->load(landed_, gatherer, {first_row, kWarpKeys}, problem_.v.dtype, latents, place, reuse);
    } else {
      const tile::GatheredRows<kWarpKeys> rows([&](int) { return place; });
      Keys& keys = take_stage();
      rows.template copy<arch::SwizzledTile<kTileKeys, 2 * kLatent>>(latents, 0, {0, 2 * problem_.shape.dim_v},
                                                                     keys.address(first_row, 0), reuse);
      rows.template copy<Panel<kTileKeys>>(is_extra ? extra.k : problem_.k, 0, {0, 2 * problem_.shape.dim},
                                           panel_of(keys, kLatentPanels).address(first_row, 0), reuse);
      shared_.barriers[stage_.index()].full.arrive_after_cp_async();
      publish_stage();
    }
  }

  HEEDFUL_DEVICE void convert(int round) const {
    Keys& keys = take_stage();
    shared_.landing.at->template convert<kConfig.type, Keys::kPanels>(landed_, round, problem_.v.dtype, keys.bytes,
                                                                      panel_of(keys, kLatentPanels).bytes);
    publish_stage();
  }

  const ListedParameters& parameters_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  uint32_t number_ = 0;
  PipelineState<kConfig.stages()> stage_;
  typename Shared<kConfig>::Landing::State landed_;
};

}  // namespace heedful::sm90::slim_mla
