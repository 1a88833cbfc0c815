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
    } else if (arch::comes_first(problem_.v.dtype == DType::kDeepSeekV32)) {
      is_paired() ? load_records<DType::kDeepSeekV32, 2>() : load_records<DType::kDeepSeekV32, 1>();
    } else {
      is_paired() ? load_records<DType::kDeepSeekV4, 2>() : load_records<DType::kDeepSeekV4, 1>();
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
  HEEDFUL_DEVICE bool is_paired() const { return this->parameters_.cluster > 1; }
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
            rows.template copy<Ropes>(ropes, 0, {0, 2 * problem_.shape.dim}, this->ropes().address(first_row(), 0),
                                      sparse::reuse_of(listed()));
          },
          sparse::reuse_of(listed()));
    });
  }

  // Records land in a buffer of their own, four at a time. As soon as four are converted, those of the next tile start
  // on their way to the same place, so that a whole tile is always in flight.
  //
  // Converting takes longer than the GEMMs. So in a cluster each CTA converts half of the records for both, as in
  // FlashMLA.
  template <DType kFormat, int kCluster>
  HEEDFUL_DEVICE void load_records() {
    constexpr int kOwnRounds = kRounds / kCluster;
    const auto own = [](int round) { return kCluster == 1 ? round : round + (arch::cluster_rank() * kOwnRounds); };
    Key key{};
    this->each_tile([&](core::WorkItem& item, int tile) {
      if (tile == 0) {
        key = look_up(item, 0);
        const NextRecords first = next_records<kFormat>(item, 0, key);
#pragma unroll 1
        for (int round = 0; round < kOwnRounds; ++round) {
          start_round<kFormat>(own(round), first);
          arch::cp_async_commit();
        }
      }
      const uint32_t members = key.members;
      const bool has_next = tile + 1 < arch::uniform(item.tiles.count());
      if (has_next && tile % 2 != 0) key = look_up(item, tile + 1);
      const NextRecords next = next_records<kFormat>(item, tile + 1, key);
      take_stage(item, tile, members);
#pragma unroll 1
      for (int round = 0; round < kOwnRounds; ++round) {
        arch::cp_async_wait<kOwnRounds - 1>();
        __syncwarp();
        convert_round<kFormat, kCluster>(own(round));
        __syncwarp();
        if (has_next) start_round<kFormat>(own(round), next);
        arch::cp_async_commit();
      }
      arch::fence_async_proxy();
      __syncwarp();
      if (arch::lane() < kPvGroups) {
        constexpr int kReceivedBytes =
            (kRounds - kOwnRounds) * sparse::kWarpRecords * 2 * (kConfig.latent + kRopeChannels);
        this->full(arch::lane()).arrive_expecting(arch::lane() == 0 ? kReceivedBytes : 0);
        this->full(arch::lane()).arrive(arch::kWarpThreads);
      }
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
    shared_.records.at[row_of(round)].template start<kFormat>(records.of_lane(row_of(round) - first_row()),
                                                              sparse::reuse_of(listed()));
  }

  template <DType kFormat, int kCluster>
  HEEDFUL_DEVICE void convert_round(int round) const {
    static_assert(kConfig.halves % kPvGroups == 0, "A tile's halves must be neighbours.");
    const uint32_t offset = Ropes::offset(row_of(round), sparse::record_lane());
    const auto in_other_cta = [](uint32_t address) { return arch::address_in_cta(address, arch::cluster_rank() ^ 1); };
    shared_.records.at[row_of(round)].template convert<kConfig.type, kFormat>([&](int panel, uint4 chunk) {
      const bool is_rope = panel == sparse::LandedRecord::kRopePanel;
      uint8_t* const first = (is_rope ? this->ropes().bytes : this->half(0).bytes) + offset;
      const int distance = is_rope ? 0 : panel * Half::kPanelBytes;
      *reinterpret_cast<uint4*>(first + distance) = chunk;
      if constexpr (kCluster > 1) {
        arch::Barrier::send(in_other_cta(arch::shared_address(first)) + distance, chunk,
                            in_other_cta(this->full(0).address()));
      }
    });
  }

  sparse::ColumnLookups<kTileKeys, 2> lookups_;
};

}  // namespace heedful::sm90::mla
