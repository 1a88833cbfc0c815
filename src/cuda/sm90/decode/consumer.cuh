// The consumer warps. Each runs its own softmax over its team's tiles of an item.
#pragma once

#include "cuda/common/record_fault.cuh"
#include "cuda/sm90/decode/finish.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_products.cuh"

namespace heedful::sm90::decode {

using core::DType;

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
      const bool spoiled = sync_consumers(has_bad_lookups(*item));
      Finisher<kConfig> finisher(parameters_, shared_, *item, teams, warp_);
      attend(*item, teams);
      finisher.finish(spoiled);
    }
  }

 private:
  static constexpr int kTileKeys = kConfig.tile_keys();

  HEEDFUL_DEVICE tile::WarpRows rows_from(int first_row) const {
    return {parameters_.packing, problem_.rules, 0, first_row};
  }

  HEEDFUL_DEVICE void load_queries(const core::WorkItem& item, int live_rows) {
    const core::HeadTensor& q = problem_.q;
    tile::with_run_length(parameters_.queries_in_runs, [&]<int kRun>() {
      const int pieces = tile::HeadPiece<kRun>::count(problem_.shape.dim);
#pragma unroll 1
      for (int index = consumer_thread(); index < live_rows * pieces; index += kConsumerThreads) {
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
    const core::Sequence& sequence = item.sequence;
    core::Fault fault = sequence.fault;
    if (!fault && core::has_lookups(problem_)) {
      // A NaN part spoils its whole block in the merge, but no other block.
      const core::VisibleKeys keys = sequence.len_q <= parameters_.cut.queries
                                         ? item.work.tiles.keys_of(item.tiles, kTileKeys)
                                         : core::sequence_keys(problem_.rules, sequence.len_q, sequence.len_k);
      fault = core::check_lookups(problem_, item.work.sequence, sequence, keys, {consumer_thread(), kConsumerThreads});
    }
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
    const tile::WarpRows rows = rows_from(teams.first_row_of(warp_));
    const int first_channel = teams.first_channel_of(warp_);
    const auto scale = tile::ScoreScale::of(problem_, work);
    tile::Alibi alibi;
    alibi.load(problem_.scoring.alibi_slopes, work, rows);
    const core::TileRange tiles = item.tiles;
    tile::OnlineSoftmax softmax;
    tile::Fragment<kConfig.warp_channels()> out;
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
        tile::apply_score_terms(scores, scale.factor, alibi, problem_.scoring, rows, work, keys);
        if (!work.inner.contains(tiles.first + step)) tile::hide_invisible(scores, rows, work, keys);
        if (softmax.update(scores, scale.unit)) out.scale_rows(softmax.correction);
        with_cache_type([&]<DType kCache>() {
          tile::multiply_values<kCache>(out, scores, shared_.v[cursor.slot()], first_channel);
        });
      }
      __syncwarp();
      if (arch::lane() == 0) handover.consumed.arrive(teams.count());
    }
    first_stage_ = first_stage_.advanced(tiles.count);

    softmax.finish();
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      if (rows.first_row + tile::row_in_warp(row) >= teams.live_rows) continue;
      float* const result = shared_.results[warp_][tile::row_in_warp(row)];
      if (tile::quad_lane() == 0) *reinterpret_cast<core::SoftmaxState*>(result) = softmax.state(row, scale.unit);
      tile::store_sums<kConfig.fp8_cache>(result + tile::kGroupChannels, out, row);
    }
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  const int warp_;
  RingCursor<kConfig.stages()> first_stage_;  // of the current item
};

}  // namespace heedful::sm90::decode
