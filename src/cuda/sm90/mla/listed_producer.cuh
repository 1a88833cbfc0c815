// The MLA kernel's producer warpgroup under key lists. Each warp gathers 16 keys of every tile, and converts them if
// they are records.
#pragma once

#include "cuda/sm90/mla/producer.cuh"

namespace heedful::sm90::mla {

template <Config kConfig>
class ListedProducer : Producer<kConfig> {
  using Base = Producer<kConfig>;

 public:
  using Base::Base;

  HEEDFUL_DEVICE void run() {
    if constexpr (!kConfig.records) {
      load_16_bit();
    } else if (problem_.v.dtype == DType::kDeepSeekV32) {
      load_records<DType::kDeepSeekV32>();
    } else {
      load_records<DType::kDeepSeekV4>();
    }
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
  using Key = sparse::GatheredKey;
  using NextRecords = sparse::RecordSource;  // each of the first 16 lanes has one
  static constexpr int kRounds = kWarpKeys / sparse::kWarpRecords;

  // A look-up takes as long for 32 lanes as for 16. So the first 16 have an even tile's keys, and the rest the next's.
  static HEEDFUL_DEVICE int first_lane(int tile) { return tile % 2 * kWarpKeys; }

  static HEEDFUL_DEVICE bool is_extra(const core::WorkItem& item, int tile) {
    return sparse::ListedPass::is_in_extra_cache(item, tile);
  }
  HEEDFUL_DEVICE const sparse::Call& listed() const { return static_cast<const ListedParameters&>(this->parameters_); }
  HEEDFUL_DEVICE int first_row() const { return this->warp_ * kWarpKeys; }
  HEEDFUL_DEVICE const core::HeadTensor& latents_of(const core::WorkItem& item, int tile) const {
    return is_extra(item, tile) ? listed().sparsity.extra.v : problem_.v;
  }

  HEEDFUL_DEVICE Key look_up(core::WorkItem& item, int even_tile) {
    return lookups_.at(listed(), this->call_, shared_.pass_of(item), item, even_tile + (arch::lane() / kWarpKeys),
                       first_row() + (arch::lane() % kWarpKeys), even_tile == 0);
  }

  HEEDFUL_DEVICE void take_stage(const core::WorkItem& item, int tile, uint32_t members) const {
    members = __shfl_down_sync(arch::kAllLanes, members, first_lane(tile));
    shared_.wait_for_stage(tile_.stage);
    shared_.lists.at->seen[tile_.stage.index()].template write<uint16_t>(first_row(), members,
                                                                         shared_.pass_of(item).queries());
  }

  HEEDFUL_DEVICE void load_16_bit() {
    Key key{};
    this->each_tile([&](core::WorkItem& item, int tile) {
      if (tile % 2 == 0) key = look_up(item, tile);
      take_stage(item, tile, key.members);
      if (arch::lane() < kPvGroups) this->full(arch::lane()).arrive();
      __syncwarp();
      const core::CachePlace place = key.place_in(first_lane(tile) + (arch::lane() % kWarpKeys));
      const Rows rows([&](int) { return place; });
      const core::HeadTensor& ropes = is_extra(item, tile) ? listed().sparsity.extra.k : problem_.k;
      this->gather_16_bit(
          rows, latents_of(item, tile),
          [&] {
            rows.template copy<Ropes>(ropes, 0, {0, 2 * problem_.shape.dim}, this->ropes().address(first_row(), 0));
          },
          arch::Reuse::kLikely);
    });
  }

  // Records land in a buffer of their own, four at a time. As soon as four are converted, those of the next tile start
  // on their way to the same place, so that a whole tile is always in flight.
  template <DType kFormat>
  HEEDFUL_DEVICE void load_records() {
    Key key{};
    this->each_tile([&](core::WorkItem& item, int tile) {
      if (tile == 0) {
        key = look_up(item, 0);
        const NextRecords first = next_records<kFormat>(item, 0, key);
#pragma unroll 1
        for (int round = 0; round < kRounds; ++round) {
          start_round<kFormat>(round, first);
          arch::cp_async_commit();
        }
      }
      const uint32_t members = key.members;
      const bool has_next = tile + 1 < arch::uniform(item.tiles.count());
      if (has_next && tile % 2 != 0) key = look_up(item, tile + 1);
      const NextRecords next = next_records<kFormat>(item, tile + 1, key);
      take_stage(item, tile, members);
#pragma unroll 1
      for (int round = 0; round < kRounds; ++round) {
        arch::cp_async_wait<kRounds - 1>();
        __syncwarp();
        convert_round<kFormat>(round);
        __syncwarp();
        if (has_next) start_round<kFormat>(round, next);
        arch::cp_async_commit();
      }
      arch::fence_async_proxy();
      __syncwarp();
      if (arch::lane() < kPvGroups) this->full(arch::lane()).arrive(1 + arch::kWarpThreads);
      __syncwarp();
    });
  }

  HEEDFUL_DEVICE int row_of(int round) const {
    return first_row() + (round * sparse::kWarpRecords) + (arch::lane() / sparse::kRecordLanes);
  }

  template <DType kFormat>
  HEEDFUL_DEVICE NextRecords next_records(const core::WorkItem& item, int tile, const Key& key) const {
    return NextRecords::at(latents_of(item, tile), kFormat,
                           key.place_in(first_lane(tile) + (arch::lane() % kWarpKeys)));
  }

  template <DType kFormat>
  HEEDFUL_DEVICE void start_round(int round, const NextRecords& records) const {
    shared_.records.at[row_of(round)].template start<kFormat>(records.of_lane(row_of(round) - first_row()));
  }

  template <DType kFormat>
  HEEDFUL_DEVICE void convert_round(int round) const {
    static_assert(kConfig.halves % kPvGroups == 0, "A tile's halves must be neighbours.");
    const uint32_t offset = Ropes::offset(row_of(round), sparse::record_lane());
    shared_.records.at[row_of(round)].template convert<kConfig.type, kFormat, Half::kPanelBytes>(
        this->half(0).bytes + offset, this->ropes().bytes + offset);
  }

  sparse::ColumnLookups<kTileKeys, 2> lookups_;
};

}  // namespace heedful::sm90::mla
