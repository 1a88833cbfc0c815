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

template <Config kConfig, int kRegisters>
class Consumer {
 public:
  HEEDFUL_DEVICE Consumer(const Parameters& parameters, Shared<kConfig>& shared, int consumer, int warp_in_group)
      : parameters_(parameters),
        problem_(parameters.problem),
        shared_(shared),
        consumer_(consumer),
        rows_{parameters.packing, parameters.problem.rules, slab_of<kConfig>(consumer),
              warp_in_group * tile::kWarpRows} {}

  HEEDFUL_DEVICE void run() {
    arch::wait_for_earlier_kernels();
    wait_for_item();
    if (!open_item()) return;
    if (consumer_ == kConfig.consumers - 1) pass_turn();
    out_.clear();
    weights_ = {};

    // ptxas serialises a wgmma that is behind a branch, so the first round has a PV too: zero weights times V.
    for (;; has_output_ = true) {
      wait_for_turn();
      start_scores();
      start_output();
      pass_turn();
      keys_.advance();
      const bool item_ends = tile_ + 1 == tiles_;
      if (!item_ends) wait_for_keys();

      arch::wgmma_wait<1>(scores_.values);
      release_keys(item_ends);
      finish_scores();
      const bool corrected = make_weights(item_ends);

      output_continues_ = tile_ != 0;
      if (output_continues_ && corrected) out_.scale_rows(softmax_.correction);
      if (!output_continues_ && has_output_) store_closed_item();
      ++tile_;
      if (item_ends) {
        close_item();
        if (!open_item()) break;
      }
    }

    start_output();
    arch::wgmma_wait<0>(out_.values);
    store_closed_item();
  }

 private:
  using Buffers = Shared<kConfig>;
  using Weights = tile::LeftOperand<kConfig.tile_keys>;
  static constexpr int kStepBytes = 32;  // of a row, in one wgmma
  static constexpr int kStepsPerPanel = arch::kPanelRowBytes / kStepBytes;
  static constexpr int kScoreSteps = kConfig.dim * core::element_bytes(kConfig.score_type()) / kStepBytes;
  // Score terms can move the maximum in every tile.
  static constexpr bool kBets = !kConfig.general;
  // A bet keeps the scores, so it can start under PV only if there is room for a second set of weights.
  static constexpr bool kHasSpareWeights = (kConfig.dim_v / 2) + kConfig.tile_keys + 32 <= kRegisters;

  // Consumers take the tensor core in turn, so that one's softmax lies under another's products. Named barrier
  // 1 + c is consumer c's: its 128 threads wait there, and the previous consumer's 128 arrive.
  HEEDFUL_DEVICE void wait_for_turn() { arch::named_barrier_sync(1 + consumer_, 2 * arch::kWarpgroupThreads); }
  HEEDFUL_DEVICE void pass_turn() {
    arch::named_barrier_arrive(consumer_ == kConfig.consumers - 1 ? 1 : 2 + consumer_, 2 * arch::kWarpgroupThreads);
  }

  // `back` is 1 for the item that has closed.
  HEEDFUL_DEVICE const Item& item(uint32_t back = 0) const { return shared_.items[(number_ - back) % kItemSlots]; }
  HEEDFUL_DEVICE auto& queries(uint32_t back = 0) const {
    return shared_.q[(number_ - back) % kConfig.query_buffers][consumer_];
  }
  HEEDFUL_DEVICE Handover& query_handover() const {
    return shared_.q_handover[number_ % kConfig.query_buffers][consumer_];
  }

  HEEDFUL_DEVICE core::SoftmaxState& closed_state(int row) const {
    return shared_.states[consumer_][rows_.first_row + tile::row_in_warp(row)];
  }

  HEEDFUL_DEVICE void wait_for_item() { query_handover().loaded.wait(number_ / kConfig.query_buffers % 2); }

  HEEDFUL_DEVICE bool open_item() {
    tiles_ = arch::uniform(item().tiles);
    inner_ = {arch::uniform(item().inner.first), arch::uniform(item().inner.count)};
    if (tiles_ == 0) return false;
    tile_ = 0;
    unit_ = item().scale.unit;
    if constexpr (kConfig.general) alibi_.load(problem_.scoring.alibi_slopes, item().work, rows_);
    softmax_.reset();
    if (problem_.rotary) rotate_queries();
    wait_for_keys();
    return true;
  }

  // In place. Each warp turns its own rows, two lanes to a row.
  HEEDFUL_DEVICE void rotate_queries() {
    const core::WorkItem& work = item().work;
    const int row_of_warp = arch::lane() / 2;
    const tile::Row row = rows_.at(work, row_of_warp);
    if (row.live && work.len_k != 0) {
      const auto channel = [&](int index) {
        return queries().at(rows_.first_row + row_of_warp, index * core::element_bytes(kConfig.score_type()));
      };
      tile::rotate_in_place(channel, kConfig.score_type(), problem_.rotary,
                            tile::rotary_position(problem_.rotary, work, row), {arch::lane() % 2, 2},
                            parameters_.rotary_in_runs);
    }
    arch::fence_async_proxy();
    arch::named_barrier_sync(1 + kConfig.consumers + consumer_, arch::kWarpgroupThreads);
  }

  HEEDFUL_DEVICE void wait_for_keys() { shared_.k_handover[keys_.slot()].loaded.wait(keys_.parity()); }

  HEEDFUL_DEVICE void start_scores() {
    const auto q = arch::SharedOperand::at(queries().address());
    const auto k = arch::SharedOperand::at(shared_.k[keys_.slot()].address());
    arch::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kScoreSteps; ++step) {
      const int panel = step / kStepsPerPanel;
      const int in_panel = step % kStepsPerPanel * kStepBytes;
      arch::wgmma<kConfig.score_type()>(scores_.values,
                                        q.advanced((panel * Buffers::QueryTile::kPanelBytes) + in_panel),
                                        k.advanced((panel * Buffers::KeyTile::kPanelBytes) + in_panel), step > 0);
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
      arch::wgmma_by_transposed<kConfig.value_type()>(out_.values, weights_.steps[step],
                                                      v.advanced(step * kStepKeys * arch::kPanelRowBytes),
                                                      output_continues_ || step > 0);
    }
    arch::wgmma_commit();
  }

  // In a pair, both blocks' loaders write this buffer, so both are told.
  HEEDFUL_DEVICE void release(Handover& handover) {
    if (arch::lane() < parameters_.cluster) handover.consumed.arrive_in_block(arch::lane());
  }

  HEEDFUL_DEVICE void release_keys(bool item_ends) {
    release(shared_.k_handover[keys_.previous_slot()]);
    if (!kConfig.stages_output() && item_ends && arch::lane() == 0) query_handover().consumed.arrive();
  }

  HEEDFUL_DEVICE void wait_for_output() {
    arch::wgmma_wait<0>(out_.values);
    if (!has_output_) return;
    release(shared_.v_handover[values_.slot()]);
    values_.advance();
  }

  HEEDFUL_DEVICE void finish_scores() {
    const core::WorkItem& work = item().work;
    if constexpr (kConfig.general) {
      const core::KeyTile keys = work.tiles.at(tile_, kConfig.tile_keys);
      tile::apply_score_terms(scores_, item().scale.factor, alibi_, problem_.scoring, rows_, work, keys);
      if (!inner_.contains(tile_)) tile::hide_invisible(scores_, rows_, work, keys);
    } else if (!inner_.contains(tile_)) {
      tile::apply_factor(scores_, item().scale.factor);
      tile::hide_outside_window(scores_, rows_, item().first_window, work.tiles.window.at(tile_, kConfig.tile_keys));
    }
  }

  // The softmax, and the wait for the PV that reads the old weights. Returns whether the output needs its correction.
  HEEDFUL_DEVICE bool make_weights(bool item_ends) {
    constexpr DType kType = kConfig.value_type();
    bool corrected = false;
    if constexpr (kBets) {
      if (tile_ == 0) softmax_.guess_reference(scores_);
      if (!kHasSpareWeights) wait_for_output();
      Weights spare;
      Weights& next = kHasSpareWeights ? spare : weights_;
      if (!softmax_.template try_update<kType>(scores_, unit_, next)) {
        corrected = softmax_.update(scores_, unit_);
        next.template round_from<kType>(scores_);
      }
      if (kHasSpareWeights) {
        wait_for_output();
        weights_.copy_from(spare);
      }
    } else {
      corrected = softmax_.update(scores_, unit_);
      // A branch that needs the sums keeps ptxas from moving the exponentials below the wait.
      if (item_ends) softmax_.finish();
      wait_for_output();
      weights_.template round_from<kType>(scores_);
    }
    return corrected;
  }

  // The item's weights are all known, though its last PV has yet to start.
  HEEDFUL_DEVICE void close_item() {
    if (kBets) softmax_.finish();
    ++number_;
    wait_for_item();  // by which the row warp has read the states of the item before
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      if (tile::quad_lane() == 0) closed_state(row) = softmax_.state(row, unit_);
    }
    __syncwarp();
  }

  HEEDFUL_DEVICE void store_closed_item() {
    const Item& closed = item(1);
    float factors[tile::kLaneRows];
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row)
      factors[row] = core::finish_row(closed_state(row), -core::kInfinity).factor;
    if (closed.has_plain_rows == 0) {
#pragma unroll
      for (int row = 0; row < tile::kLaneRows; ++row) {
        factors[row] =
            tile::finish_row(closed_state(row), problem_, closed.work, rows_.of_lane(closed.work, row)).factor;
      }
    }
#pragma unroll
    for (float& factor : factors) factor *= closed.out_factor;

    if (kConfig.general && !parameters_.output_in_chunks) {
      tile::store_elements(out_, factors, problem_, closed.work, rows_);
    } else if constexpr (kConfig.stages_output()) {
      tile::store_in_tile<kConfig.type>(out_, factors, queries(1), rows_.first_row);
      arch::fence_async_proxy();
    } else {
      tile::store_in_chunks<kConfig.type>(out_, factors, problem_, closed.work, rows_);
    }
    __syncwarp();
    if (arch::lane() == 0) shared_.rows_finished[consumer_].arrive();
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  Buffers& shared_;
  const int consumer_;
  const tile::WarpRows rows_;

  RingCursor<kConfig.key_stages> keys_;
  RingCursor<kConfig.value_stages> values_;
  uint32_t number_ = 0;  // of the current item, among this block's
  int tile_;
  int tiles_;
  core::TileRange inner_;
  bool has_output_ = false;        // after the first round
  bool output_continues_ = false;  // else the next PV overwrites the sums
  float unit_;
  tile::Alibi alibi_;

  tile::Fragment<kConfig.tile_keys> scores_;
  Weights weights_;
  tile::Fragment<kConfig.dim_v> out_;
  tile::OnlineSoftmax softmax_;
};

}  // namespace heedful::sm90::prefill
