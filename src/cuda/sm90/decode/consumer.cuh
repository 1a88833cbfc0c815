// The consumer warps. For each item they divide its slabs of 16 rows, the channels of a wide V, and then its tiles
// among themselves; each runs its own softmax, and they merge their results through shared memory.
#pragma once

#include "cuda/common/record_fault.cuh"
#include "cuda/sm90/decode/shared.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/merge.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_products.cuh"

namespace heedful::sm90::decode {

using core::DType;

// How the warps divide an item. A team reads the same tiles, and teams take tiles in turn.
template <Config kConfig>
struct Teams {
  int live_rows;
  int team_warps;  // a power of two

  static HEEDFUL_DEVICE Teams of(const core::WorkItem& item, const core::RowPacking& packing) {
    const int rows = min(item.len_q - item.first_query, packing.queries) * packing.heads;
    return {rows, kConfig.channel_warps() << (32 - __clz(max(rows - 1, 0) / kSlabRows))};
  }

  HEEDFUL_DEVICE int count() const { return kConsumerWarps >> (__ffs(team_warps) - 1); }
  HEEDFUL_DEVICE int team_of(int warp) const { return warp >> (__ffs(team_warps) - 1); }
  HEEDFUL_DEVICE int slab_of(int warp) const { return (warp & (team_warps - 1)) / kConfig.channel_warps(); }
  HEEDFUL_DEVICE int warp_of(int team, int slab, int channel_warp) const {
    return (team * team_warps) + (slab * kConfig.channel_warps()) + channel_warp;
  }
};

template <Config kConfig>
class Consumer {
 public:
  HEEDFUL_DEVICE Consumer(const Parameters& parameters, Shared<kConfig>& shared, int warp)
      : parameters_(parameters), problem_(parameters.problem), shared_(shared), warp_(warp) {}

  HEEDFUL_DEVICE void run() {
    for (ItemReader reader;; reader.close(shared_)) {
      const Item* const item = reader.open(shared_);
      if (item == nullptr) return;
      const auto teams = Teams<kConfig>::of(item->work, parameters_.packing);
      load_queries(item->work, teams.live_rows);
      const bool spoiled = arch::named_barrier_any(kBarrier, kConsumerThreads, has_bad_lookups(*item));
      attend(*item, teams);
      arch::named_barrier_sync(kBarrier, kConsumerThreads);
      merge_results(*item, teams, spoiled);
      if (item->fills_empty_rows != 0) fill_empty_rows(item->work);
    }
  }

 private:
  static constexpr int kBarrier = 1;
  static constexpr int kTileKeys = kConfig.tile_keys();
  static constexpr int kWarpChannels = Shared<kConfig>::kWarpChannels;
  static constexpr int kWarpGroups = kWarpChannels / gpu::kGroupChannels;

  HEEDFUL_DEVICE int thread() const { return (warp_ * arch::kWarpThreads) + arch::lane(); }
  HEEDFUL_DEVICE tile::WarpRows rows_from(int first_row) const {
    return {parameters_.packing, problem_.rules, 0, first_row};
  }

  HEEDFUL_DEVICE void load_queries(const core::WorkItem& item, int live_rows) {
    const core::HeadTensor& q = problem_.q;
    tile::with_run_length(parameters_.queries_in_runs, [&]<int kRun>() {
      const int pieces = tile::HeadPiece<kRun>::count(problem_.shape.dim);
#pragma unroll 1
      for (int index = thread(); index < live_rows * pieces; index += kConsumerThreads) {
        const int row_index = index / pieces;
        const tile::Row row = rows_from(0).at(item, row_index);
        tile::HeadPiece<kRun> piece(index % pieces, problem_.shape.dim, problem_.rotary, true);
        piece.load(tile::RowChannels(q, {item.rows.outer, row.out_token}, row.head),
                   kConfig.fp8_cache ? q.dtype : kConfig.type);
        if (problem_.rotary) {
          piece.turn(tile::rotary_position(problem_.rotary, item, row));
          if (kConfig.fp8_cache && q.dtype == DType::kE4M3) piece.template round_to<DType::kE4M3>();
          if (kConfig.fp8_cache && q.dtype == DType::kE5M2) piece.template round_to<DType::kE5M2>();
        }
        piece.store([&](int channel) { return shared_.q.at(row_index, 2 * channel); }, kConfig.type);
      }
    });
  }

  HEEDFUL_DEVICE bool has_bad_lookups(const Item& item) const {
    if (item.work.spoiled != 0) return false;
    const core::Fault fault = core::check_lookups(problem_, item.work.sequence, item.sequence, item.checked_keys,
                                                  {thread(), kConsumerThreads});
    gpu::record_fault(parameters_.errors, fault);
    return static_cast<bool>(fault);
  }

  // Calls body<the cache's type>().
  template <class Body>
  HEEDFUL_DEVICE void with_cache_type(Body body) const {
    if constexpr (!kConfig.fp8_cache) {
      body.template operator()<kConfig.type>();
    } else if (problem_.k.dtype == DType::kE4M3) {
      body.template operator()<DType::kE4M3>();
    } else {
      body.template operator()<DType::kE5M2>();
    }
  }

  // Leaves this warp's result in shared memory.
  HEEDFUL_DEVICE void attend(const Item& item, const Teams<kConfig>& teams) {
    const core::WorkItem& work = item.work;
    const tile::WarpRows rows = rows_from(teams.slab_of(warp_) * kSlabRows);
    const int first_channel = warp_ % kConfig.channel_warps() * kWarpChannels;
    const tile::ScoreScale scale = tile::score_scale(problem_, work);
    const core::TileRange tiles = item.tiles;
    tile::OnlineSoftmax softmax;
    tile::Fragment<kWarpChannels> out;
    softmax.reset();
    out.clear();

    // The teams' count divides the stages', so a warp never waits on a stage whose last lap is another warp's.
    for (int step = teams.team_of(warp_); step < tiles.count; step += teams.count()) {
      const auto cursor = first_stage_.advanced(step);
      const core::KeyTile keys = work.tiles.at(tiles.first + step, kTileKeys);
      Handover& handover = shared_.tile_handover[cursor.slot()];
      handover.loaded.wait(cursor.parity());
      if (rows.first_row < teams.live_rows) {
        tile::Fragment<kTileKeys> scores;
        with_cache_type([&]<DType kCache>() {
          tile::multiply_keys<kConfig.type, kCache>(scores, shared_.q, rows.first_row, shared_.k[cursor.slot()]);
        });
        tile::apply_score_terms(scores, scale, problem_.scoring, rows, work, keys);
        if (!work.inner.contains(tiles.first + step)) tile::hide_invisible<true>(scores, rows, work, keys);
        if (softmax.update(scores, scale.unit)) out.scale_rows(softmax.correction);
        with_cache_type([&]<DType kCache>() {
          tile::multiply_values<kCache>(out, scores, shared_.v[cursor.slot()], first_channel);
        });
      }
      __syncwarp();
      if (arch::lane() == 0) handover.consumed.arrive(teams.count());
    }
    first_stage_.advance(tiles.count);

    softmax.finish();
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      if (rows.first_row + tile::row_in_warp(row) >= teams.live_rows) continue;
      float* const result = shared_.results[warp_][tile::row_in_warp(row)];
      if (tile::quad_lane() == 0) *reinterpret_cast<core::SoftmaxState*>(result) = softmax.state(row, scale.unit);
      tile::store_sums<kConfig.fp8_cache>(result + gpu::kGroupChannels, out, row);
    }
  }

  HEEDFUL_DEVICE void merge_results(const Item& item, const Teams<kConfig>& teams, bool spoiled) {
    constexpr int kGroups = kConfig.dim / gpu::kGroupChannels;
    const int busy_teams = min(teams.count(), item.tiles.count);
    for (int index = thread(); index < teams.live_rows * kGroups; index += kConsumerThreads) {
      const int row = index / kGroups;
      const int group = index % kGroups;
      if (group * gpu::kGroupChannels >= problem_.shape.dim_v) continue;
      tile::MergedGroup merged;
      for (int team = 0; team < busy_teams; ++team) {
        const int warp = teams.warp_of(team, row / kSlabRows, group / kWarpGroups);
        merged.add_part(shared_.results[warp][row % kSlabRows], group % kWarpGroups);
      }
      if (spoiled) merged.state.sum = core::kNaN;
      if (item.part_slot == kNotSplit) {
        merged.store_output(problem_, item.work, rows_from(0).at(item.work, row), group);
      } else {
        merged.store_part(parameters_.parts.row(item.part_slot, row, problem_.shape.dim_v), group);
      }
    }
  }

  HEEDFUL_DEVICE void fill_empty_rows(const core::WorkItem& item) {
    const int groups = core::ceil_div(problem_.shape.dim_v, gpu::kGroupChannels);
    for (uint32_t query = item.len_q + warp_; query < item.rows.count; query += kConsumerWarps) {
      for (int index = arch::lane(); index < parameters_.packing.heads * groups; index += arch::kWarpThreads) {
        const tile::Row row{.head = item.first_head + (index / groups),
                            .out_token = item.rows.start + static_cast<int32_t>(query),
                            .live = false,
                            .stored = true};
        tile::MergedGroup{}.store_output(problem_, item, row, index % groups);
      }
    }
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  const int warp_;
  RingCursor<kConfig.stages()> first_stage_;  // of the current item
};

}  // namespace heedful::sm90::decode
