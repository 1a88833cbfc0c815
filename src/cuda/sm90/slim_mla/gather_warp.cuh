// One of the slim MLA kernel's gather warps, which load listed keys. Teams of kTileWarps take the tiles in turn.
#pragma once

#include "cuda/sm90/slim_mla/shared.cuh"

namespace heedful::sm90::slim_mla {

template <Config kConfig>
class GatherWarp {
 public:
  HEEDFUL_DEVICE GatherWarp(const ListedParameters& parameters, Shared<kConfig>& shared, int warp)
      : parameters_(parameters), shared_(shared), warp_(warp), first_tile_(warp / kTileWarps<kConfig>) {
    stage_ = stage_.advanced(first_tile_);
  }

  HEEDFUL_DEVICE void run() {
    for (ItemQueueState item_state;; shared_.items.close(item_state)) {
      core::WorkItem* const item = shared_.items.open(item_state);
      if (item == nullptr) break;
      gpu::wait_for_cache(parameters_.call);
      const int tiles = arch::uniform(item->tiles.count());
      const int rounds = (tiles + kTeams - 1 - first_tile_) / kTeams;
      if constexpr (!kConfig.records) {
        load_16_bit(*item, rounds);
      } else if (arch::comes_first(problem().v.dtype == core::DType::kDeepSeekV32)) {
        load_records<core::DType::kDeepSeekV32>(*item, rounds);
      } else {
        load_records<core::DType::kDeepSeekV4>(*item, rounds);
      }
      first_tile_ = tile_of(rounds) - tiles;
    }
    arch::cp_async_wait_all();
  }

 private:
  static constexpr int kTeams = kGatherWarps / kTileWarps<kConfig>;
  static_assert(kConfig.stages() % kTeams == 0, "A team must see every phase of its stages' barriers.");
  // In a round the warp loads its keys of one tile. A look-up has a lane for each key of several rounds.
  static constexpr int kRoundKeys = kTileKeys / kTileWarps<kConfig>;
  static constexpr int kLookupRounds = arch::kWarpThreads / kRoundKeys;

  HEEDFUL_DEVICE const core::Problem& problem() const { return parameters_.call.problem; }
  HEEDFUL_DEVICE int tile_of(int round) const { return first_tile_ + (round * kTeams); }
  HEEDFUL_DEVICE int first_row() const { return warp_ % kTileWarps<kConfig> * kRoundKeys; }
  static HEEDFUL_DEVICE int first_lane(int round) { return round % kLookupRounds * kRoundKeys; }

  HEEDFUL_DEVICE bool is_extra(const core::WorkItem& item, int round) const {
    return sparse::ListedPass::is_in_extra_cache(item, tile_of(round));
  }
  HEEDFUL_DEVICE const core::HeadTensor& latents_of(const core::WorkItem& item, int round) const {
    return is_extra(item, round) ? parameters_.sparsity.extra.v : problem().v;
  }

  HEEDFUL_DEVICE sparse::GatheredKey look_up(core::WorkItem& item, int first_round) {
    return lookups_.at(parameters_, parameters_.call, shared_.lists.at->passes[&item - shared_.items.items], item,
                       tile_of(first_round + (arch::lane() / kRoundKeys)), first_row() + (arch::lane() % kRoundKeys),
                       first_round == 0);
  }

  HEEDFUL_DEVICE Tile& take_stage() const {
    shared_.barriers[stage_.index()].empty.wait(stage_.phase() ^ 1U);
    return shared_.tiles[stage_.index()];
  }

  HEEDFUL_DEVICE void publish_stage(int row, bool is_seen, bool writes) {
    if (writes) shared_.lists.at->seen[stage_.index()][row] = is_seen ? 1 : 0;
    __syncwarp();
    if (arch::lane() == 0) shared_.barriers[stage_.index()].full.arrive();
    __syncwarp();
    stage_ = stage_.advanced(kTeams);
  }

  HEEDFUL_DEVICE void load_16_bit(core::WorkItem& item, int rounds) {
    using Rows = tile::GatheredRows<kTileKeys>;
    using Latents = arch::SwizzledTile<kTileKeys, 2 * kLatent>;
    sparse::GatheredKey key{};
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      if (round % kLookupRounds == 0) key = look_up(item, round);
      const core::CachePlace place = key.place_in(first_lane(round) + (arch::lane() % kRoundKeys));
      const Rows rows([&](int) { return place; });
      const core::HeadTensor& ropes = is_extra(item, round) ? parameters_.sparsity.extra.k : problem().k;
      Tile& tile = take_stage();
      const arch::Reuse reuse = sparse::reuse_of(parameters_);
      rows.copy<Latents>(latents_of(item, round), 0, {0, 2 * problem().shape.dim_v}, tile.address(), reuse);
      rows.copy<Panel>(ropes, 0, {0, 2 * problem().shape.dim}, panel_of(tile, kLatentPanels).address(), reuse);
      shared_.barriers[stage_.index()].full.arrive_after_cp_async();
      publish_stage(arch::lane(), place.outer != Rows::kNowhere, arch::lane() < kRoundKeys);
    }
  }

  // As soon as a round's records are converted, those of a later round start on their way to the same buffers.
  template <core::DType kFormat>
  HEEDFUL_DEVICE void load_records(core::WorkItem& item, int rounds) {
    const int record = arch::lane() / sparse::kRecordLanes;
    sparse::RecordSource sources{};
    uint32_t seen = 0;  // a bit for this lane's record of each round in flight, the latest lowest
#pragma unroll 1
    for (int next = 0; next < rounds + kRoundsInFlight; ++next) {
      sparse::LandedRecord& landed = shared_.records.at[warp_][next % kRoundsInFlight][record];
      if (next >= kRoundsInFlight) {
        arch::cp_async_wait<kRoundsInFlight - 1>();
        __syncwarp();
        uint8_t* const first = take_stage().bytes + Tile::offset(first_row() + record, sparse::record_lane());
        landed.convert<kConfig.type, kFormat>(
            [&](int panel, uint4 chunk) { *reinterpret_cast<uint4*>(first + (panel * Tile::kPanelBytes)) = chunk; });
        publish_stage(first_row() + record, (seen & (1U << (kRoundsInFlight - 1))) != 0, sparse::record_lane() == 0);
      }
      seen <<= 1U;
      if (next < rounds) {
        if (next % kLookupRounds == 0) {
          sources = sparse::RecordSource::at(latents_of(item, next + (arch::lane() / kRoundKeys)), kFormat,
                                             look_up(item, next).place);
        }
        const sparse::RecordSource source = sources.of_lane(first_lane(next) + record);
        landed.start<kFormat>(source, sparse::reuse_of(parameters_));
        seen |= source.scales != sparse::RecordSource::kNowhere ? 1U : 0U;
      }
      arch::cp_async_commit();
    }
  }

  const ListedParameters& parameters_;
  Shared<kConfig>& shared_;
  const int warp_;
  int first_tile_;  // this team's, in the current item
  PipelineState<kConfig.stages()> stage_;
  sparse::ColumnLookups<kTileKeys, kLookupRounds * kTeams> lookups_;
};

}  // namespace heedful::sm90::slim_mla
