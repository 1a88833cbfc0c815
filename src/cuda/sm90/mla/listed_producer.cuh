// The MLA kernel's producer warpgroup under key lists. Each warp gathers 16 keys of every tile, and converts them if
// they are records.
#pragma once

#include "cuda/sm90/mla/producer.cuh"
#include "cuda/sparse/record_rows.cuh"

namespace heedful::sm90::mla {

template <Config kConfig>
class ListedProducer : Producer<kConfig> {
  using Base = Producer<kConfig>;

 public:
  using Base::Base;

  // Records have a loop of their own, since each loop needs all of the producer's registers.
  HEEDFUL_DEVICE void run() {
    core::is_records(problem_.v.dtype) ? load_tiles<true>() : load_tiles<false>();
    arch::cp_async_wait_all();
  }

 private:
  using Base::kWarpKeys;
  using Base::problem_;
  using Base::shared_;
  using Base::tile_;
  using Half = typename Shared<kConfig>::Half;
  using Ropes = typename Shared<kConfig>::Ropes;
  using Rows = typename Base::Rows;

  struct Halves {
    uint32_t addresses[kPvGroups];

    HEEDFUL_DEVICE uint32_t address(uint32_t row, uint32_t chunk) const {
      return (chunk < Half::kRowChunks ? addresses[0] : addresses[1]) + Half::offset(row, chunk % Half::kRowChunks);
    }
  };
  using Records = sparse::RecordRows<kConfig.type, kWarpKeys, Halves, Ropes>;

  static HEEDFUL_DEVICE bool is_extra(const core::WorkItem& item, int tile) {
    return sparse::ListedPass<1>::is_in_extra_cache(item, tile);
  }
  HEEDFUL_DEVICE const sparse::Call& listed() const { return static_cast<const ListedParameters&>(this->parameters_); }
  HEEDFUL_DEVICE int first_row() const { return this->warp_ * kWarpKeys; }
  HEEDFUL_DEVICE const core::HeadTensor& latents_of(const core::WorkItem& item, int tile) const {
    return is_extra(item, tile) ? listed().sparsity.extra.v : problem_.v;
  }

  // Each tile's keys are looked up while the tile before is on its way.
  template <bool kHasRecords>
  HEEDFUL_DEVICE void load_tiles() {
    Rows rows([](int) { return core::CachePlace{}; });
    this->each_tile([&](core::WorkItem& item, int tile) {
      if (tile == 0) rows = look_up(item, 0);
      shared_.wait_for_stage(tile_.stage);
      publish_seen(rows);
      kHasRecords ? start_records(rows, latents_of(item, tile)) : gather(rows, item, tile);
      if (tile + 1 < arch::uniform(item.tiles.count())) {
        rows = look_up(item, tile + 1);
        if (kHasRecords) Records::prefetch(rows, latents_of(item, tile + 1));
      }
      if (kHasRecords) finish_records();
    });
  }

  HEEDFUL_DEVICE Rows look_up(core::WorkItem& item, int tile) const {
    const core::KeyTile keys = item.tiles.at(tile, kTileKeys);
    const int column = first_row() + arch::lane();
    sparse::ListedKey key;
    if (arch::lane() < kWarpKeys && keys.holds(column)) {
      key = shared_.pass_of(item).find(listed(), item, is_extra(item, tile), keys.first_key + column);
    }
    gpu::poison(this->call_, item, key.fault);
    return Rows([&](int) { return key.members != 0 ? key.place : core::CachePlace{Rows::kNowhere, 0}; });
  }

  HEEDFUL_DEVICE void publish_seen(const Rows& rows) const {
    const uint32_t seen = __ballot_sync(arch::kAllLanes, rows.place_of(arch::lane()).outer != Rows::kNowhere);
    if (arch::lane() == 0) {
      shared_.lists.at->seen[tile_.stage.index()][this->warp_] = static_cast<uint16_t>(seen);
      for (int half = 0; half < kPvGroups; ++half) this->full(half).arrive();
    }
    __syncwarp();
  }

  HEEDFUL_DEVICE void gather(const Rows& rows, const core::WorkItem& item, int tile) const {
    const core::HeadTensor& ropes = is_extra(item, tile) ? listed().sparsity.extra.k : problem_.k;
    this->gather_16_bit(
        rows, latents_of(item, tile),
        [&] {
          rows.template copy<Ropes>(ropes, 0, {0, 2 * problem_.shape.dim}, this->ropes().address(first_row(), 0));
        },
        arch::Reuse::kLikely);
  }

  HEEDFUL_DEVICE Records records() const {
    return {problem_.v.dtype, Halves{{this->half(0).address(), this->half(1).address()}}, this->ropes(),
            shared_.lists.at->scales, first_row()};
  }

  HEEDFUL_DEVICE void start_records(const Rows& rows, const core::HeadTensor& cache) const {
    static_assert(kConfig.halves % 2 != 0);
    this->wait_for_late_half([] {});
    records().start(rows, cache);
  }

  HEEDFUL_DEVICE void finish_records() const {
    arch::cp_async_wait_all();
    records().convert();
    arch::fence_async_proxy();
    for (int half = 0; half < kPvGroups; ++half) this->full(half).arrive();
  }
};

}  // namespace heedful::sm90::mla
