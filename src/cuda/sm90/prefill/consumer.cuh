// A consumer warpgroup: 64 rows of every item, through one software pipeline that never drains between items.
//
//   tensor core   QK(n)  PV(n-1)  | the other consumers' turns |  QK(n+1)  PV(n)
//   this warp            softmax(n) ......  rescale or store
//
// When tile n opens an item, PV(n-1) closes the one before, and its store takes the place of the rescale.
#pragma once

#include "cuda/arch/wgmma.cuh"
#include "cuda/sm90/prefill/shared.cuh"
#include "cuda/tile/channels.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/output.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/softmax.cuh"

namespace heedful::sm90::prefill {

template <Config kConfig>
class Consumer {
 public:
  HEEDFUL_DEVICE Consumer(const Parameters& parameters, Shared<kConfig>& shared, int consumer, int warp_in_group)
      : parameters_(parameters),
        problem_(parameters.problem),
        shared_(shared),
        consumer_(consumer),
        rows_{parameters.packing, parameters.problem.rules, (arch::cluster_rank() * kConfig.consumers) + consumer,
              warp_in_group * tile::kWarpRows} {}

  HEEDFUL_DEVICE void run() {
    arch::wait_for_earlier_kernels();
    if (!open_next_item()) return;
    if (consumer_ == kConfig.consumers - 1) pass_turn();
    out_.clear();
    weights_ = {};

    // ptxas serialises a wgmma that is behind a branch, so the first round has a PV too: zero weights times the first
    // V.
    for (bool first = true;; first = false) {
      start_scores();
      start_output();
      pass_turn();

      arch::wgmma_wait<1>(scores_.values);
      release_keys();
      finish_scores();

      arch::wgmma_wait<0>(out_.values);
      if (!first) release(shared_.v_handover, values_);
      output_continues_ = tile_ != 0;
      if (!output_continues_ || !softmax_.template try_update<kConfig.type>(scores_, scale_.unit, weights_)) {
        const bool corrected = softmax_.update(scores_, scale_.unit);
        weights_.template round_from<kConfig.type>(scores_);
        if (output_continues_ && corrected) out_.scale_rows(softmax_.correction);
        if (!output_continues_ && !first) store_closed_item();
      }

      if (++tile_ == tiles_) {
        close_item();
        if (!open_next_item()) break;
      }
    }

    start_output();
    arch::wgmma_wait<0>(out_.values);
    store_closed_item();
  }

 private:
  using Buffers = Shared<kConfig>;
  using Cursor = RingCursor<kConfig.stages>;
  static constexpr int kStepBytes = 32;  // of a row, in one wgmma
  static constexpr int kStepsPerPanel = arch::kPanelRowBytes / kStepBytes;
  static constexpr int kScoreSteps = kConfig.dim * Buffers::kElementBytes / kStepBytes;

  // Consumers take the tensor core in turn, so that one's softmax lies under another's products. Named barrier
  // 1 + c is consumer c's: its 128 threads wait there, and the previous consumer's 128 arrive.
  HEEDFUL_DEVICE void wait_for_turn() { arch::named_barrier_sync(1 + consumer_, 2 * arch::kWarpgroupThreads); }
  HEEDFUL_DEVICE void pass_turn() {
    arch::named_barrier_arrive(consumer_ == kConfig.consumers - 1 ? 1 : 2 + consumer_, 2 * arch::kWarpgroupThreads);
  }

  HEEDFUL_DEVICE bool open_next_item() {
    item_ = reader_.next(shared_);
    if (item_ == nullptr) return false;
    tile_ = 0;
    tiles_ = arch::uniform(item_->tiles.count());
    inner_ = {arch::uniform(item_->inner.first), arch::uniform(item_->inner.count)};
    scale_ = kConfig.general ? tile::score_scale(problem_, *item_) : tile::ScoreScale{problem_.scoring.scale};
    softmax_.reset();

    shared_.q_handover[consumer_].loaded.wait(queries_.parity());
    queries_.advance();
    if (problem_.rotary) rotate_queries();
    if constexpr (kConfig.query_in_registers) {
      const int row = rows_.first_row + (arch::lane() % tile::kWarpRows);
#pragma unroll
      for (int step = 0; step < kScoreSteps; ++step) {
        const int chunk = (2 * step) + (arch::lane() / tile::kWarpRows);
        arch::load_matrices(query_.steps[step], shared_.q[consumer_].address(row, chunk));
      }
      release_query();
    }
    return true;
  }

  // In place. Each warp turns its own rows, two lanes to a row.
  HEEDFUL_DEVICE void rotate_queries() {
    const int row_of_warp = arch::lane() / 2;
    const tile::Row row = rows_.at(*item_, row_of_warp);
    if (row.live && item_->len_k != 0) {
      const auto channel = [&](int index) {
        return shared_.q[consumer_].at(rows_.first_row + row_of_warp, index * Buffers::kElementBytes);
      };
      tile::rotate_in_place(channel, kConfig.type, problem_.rotary, tile::rotary_position(problem_.rotary, *item_, row),
                            {arch::lane() % 2, 2}, parameters_.rotary_in_runs);
    }
    arch::fence_async_proxy();
    arch::named_barrier_sync(1 + kConfig.consumers + consumer_, arch::kWarpgroupThreads);
  }

  HEEDFUL_DEVICE void wait_for_keys() { shared_.k_handover[keys_.slot()].loaded.wait(keys_.parity()); }

  HEEDFUL_DEVICE void start_scores() {
    const auto q = arch::SharedOperand::at(shared_.q[consumer_].address());
    const auto k = arch::SharedOperand::at(shared_.k[keys_.slot()].address());
    wait_for_keys();
    wait_for_turn();
    arch::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kScoreSteps; ++step) {
      const int panel = step / kStepsPerPanel;
      const int in_panel = step % kStepsPerPanel * kStepBytes;
      const auto k_step = k.advanced((panel * Buffers::KeyTile::kPanelBytes) + in_panel);
      if constexpr (kConfig.query_in_registers) {
        arch::wgmma<kConfig.type, false>(scores_.values, query_.steps[step], k_step, step > 0);
      } else {
        const auto q_step = q.advanced((panel * Buffers::QueryTile::kPanelBytes) + in_panel);
        arch::wgmma<kConfig.type, false>(scores_.values, q_step, k_step, step > 0);
      }
    }
    arch::wgmma_commit();
  }

  HEEDFUL_DEVICE void start_output() {
    constexpr int kStepKeys = 16;
    shared_.v_handover[values_.slot()].loaded.wait(values_.parity());
    const auto v = arch::SharedOperand::at(shared_.v[values_.slot()].address(), Buffers::ValueTile::kPanelBytes);
    arch::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kConfig.tile_keys / kStepKeys; ++step) {
      arch::wgmma<kConfig.type, true>(out_.values, weights_.steps[step],
                                      v.advanced(step * kStepKeys * arch::kPanelRowBytes),
                                      output_continues_ || step > 0);
    }
    arch::wgmma_commit();
  }

  // In a pair, both blocks' loaders write this buffer, so both are told.
  HEEDFUL_DEVICE void release(Handover (&handovers)[kConfig.stages], Cursor& cursor) {
    if (arch::lane() < parameters_.cluster) handovers[cursor.slot()].consumed.arrive_in_block(arch::lane());
    cursor.advance();
  }

  HEEDFUL_DEVICE void release_query() {
    __syncwarp();
    if (arch::lane() == 0) shared_.q_handover[consumer_].consumed.arrive();
  }

  HEEDFUL_DEVICE void release_keys() {
    release(shared_.k_handover, keys_);
    if (!kConfig.query_in_registers && tile_ == tiles_ - 1) release_query();
  }

  HEEDFUL_DEVICE void finish_scores() {
    const auto keys = [&] { return item_->tiles.at(tile_, kConfig.tile_keys); };
    if constexpr (kConfig.general) tile::apply_score_terms(scores_, scale_, problem_.scoring, rows_, *item_, keys());
    if (!inner_.contains(tile_)) tile::hide_invisible<kConfig.general>(scores_, rows_, *item_, keys());
  }

  // The item's weights are all known, though its last PV has yet to start.
  HEEDFUL_DEVICE void close_item() {
    softmax_.finish();
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      closed_factors_[row] = tile::finish_row(softmax_.state(row, scale_.unit), problem_, *item_,
                                              rows_.of_lane(*item_, row), tile::quad_lane() == 0);
    }
    closed_item_ = item_;
  }

  HEEDFUL_DEVICE void store_closed_item() {
    if (!kConfig.general || parameters_.output_in_chunks) {
      tile::store_in_chunks<kConfig.type>(out_, closed_factors_, problem_, *closed_item_, rows_);
    } else {
      tile::store_elements(out_, closed_factors_, problem_, *closed_item_, rows_);
    }
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  Buffers& shared_;
  const int consumer_;
  const tile::WarpRows rows_;

  ItemReader reader_;
  RingCursor<1> queries_;
  Cursor keys_;
  Cursor values_;

  const core::WorkItem* item_;
  int tile_;
  int tiles_;
  bool output_continues_ = false;  // else the next PV overwrites the sums
  core::TileRange inner_;
  tile::ScoreScale scale_;
  const core::WorkItem* closed_item_;
  float closed_factors_[tile::kLaneRows];

  tile::LeftOperand<kConfig.dim> query_;
  tile::Fragment<kConfig.tile_keys> scores_;
  tile::LeftOperand<kConfig.tile_keys> weights_;
  tile::Fragment<kConfig.dim_v> out_;
  tile::OnlineSoftmax softmax_;
};

}  // namespace heedful::sm90::prefill
