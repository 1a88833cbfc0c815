// A prefill consumer warpgroup: 64 rows of every item, in one software pipeline that does not drain between items.
//
//   tensor core   QK(n)  PV(n-1)  | the other consumers' GEMMs |  QK(n+1)  PV(n)
//   this warp            softmax(n) ......  rescale or store
//
// When tile n is an item's first, PV(n-1) is the previous item's last, and that item's store replaces the rescale. An
// item is "open" from its first QK until its last softmax, and "closed" after that.
#pragma once

#include "cuda/arch/wgmma.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/sm90/prefill/shared.cuh"
#include "cuda/tile/channels.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/output.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/segment_totals.cuh"
#include "cuda/tile/softmax.cuh"

namespace heedful::sm90::prefill {

template <Config kConfig, int kRegisters>
class Consumer {
 public:
  HEEDFUL_DEVICE Consumer(const Parameters& parameters, Shared<kConfig>& shared, int consumer, int warp_in_group)
      : parameters_(parameters),
        problem_(parameters.call.problem),
        shared_(shared),
        consumer_(consumer),
        m_tile_(m_tile_of(parameters_, consumer)),
        first_row_(warp_in_group * tile::kWarpRows) {}

  HEEDFUL_DEVICE void run() {
    Totals totals;
    if (!wait_for_work<kConfig>(parameters_.call)) return;
    gpu::prefetch_first_tasks(parameters_.call,
                              (consumer_ * arch::kWarpgroupThreads) + (threadIdx.x % arch::kWarpgroupThreads));
    wait_for_item();
    if (consumer_ == kConfig.consumers - 1) ping_pong_arrive();
    if (!open_item()) return;
    run_pipeline(totals);
    finish_closed_item(totals);
  }

 private:
  using Buffers = Shared<kConfig>;
  using Totals = tile::SegmentTotals<kConfig.dim_v / 2>;
  using Probs = tile::OperandA<kConfig.tile_keys>;
  static constexpr int kScoreSteps = kConfig.dim * core::element_bytes(kConfig.score_type()) / arch::kStepBytes;
  // ptxas wants one instruction's operands to fit the 128 registers with which four warpgroups are launched.
  static constexpr int kPvParts = kConfig.producer_warpgroups() == 2 && kConfig.dim_v > 128 ? 2 : 1;
  static constexpr bool kHasTwoKeyStages = kConfig.key_stages == 2;
  // Dim 512 and general sparse kernels have no register for the poll's result.
  static constexpr bool kPollsKeys = kHasTwoKeyStages && kConfig.dim < 512 && !(kConfig.general && kConfig.sparse);
  // The optimistic softmax keeps the scores, so it can overlap PV only if there are registers for a second P. Where
  // there are none, a general kernel fills that time with its score terms.
  static constexpr bool kHasSpareProbs =
      (kConfig.dim_v / 2) + kConfig.tile_keys + (kConfig.general ? 64 : 24) <= kRegisters;
  // PV takes P from registers, so issuing it holds the warp until QK has ended. A long QK leaves time to run
  // recycle_buffers first.
  static constexpr bool kDefersRecycling = kHasSpareProbs && kScoreSteps >= 8 && kConfig.value_stages > 2;
  // Releasing K during the softmax lets its instructions fill the gaps between the exponentials. With two stages the
  // next load cannot wait that long, but under key lists there is no register for an earlier release.
  static constexpr bool kReleasesUnderSoftmax =
      kHasSpareProbs && !kConfig.general && (!kHasTwoKeyStages || kConfig.listed);
  // run_inner_tiles pays where the tensor cores wait for the softmax.
  static constexpr bool kHasInnerLoop = !kConfig.general && kConfig.dim < 128;
  static constexpr bool kMayIdle = kConfig.may_idle();
  // With FP8 queries the tensor cores wait for the softmax, and less accuracy is promised.
  static constexpr bool kRowSumInFp16 = core::is_fp8(kConfig.score_type()) && !kConfig.general;

  // Runs all items. It leaves the last one closed, and its accumulator unstored.
  HEEDFUL_DEVICE void run_pipeline(Totals& totals) {
    has_output_ = has_used_values_ = output_continues_ = false;
    acc_.clear();
    probs_ = spare_probs_ = {};
    // RoPE's long code follows the main loop's, so that this lies among the instructions that a launch prefetches.
    for (bool is_rotated = !problem_.rotary;; is_rotated = true) {
      if (arch::comes_first(is_rotated) && !run_items(totals)) break;
      rotate_queries();
    }
    recycle_buffers_if_deferred();
    issue_pv();
    arch::wgmma_wait<0>(acc_.values);
  }

  // Returns false after the last item, or true once it has opened one whose queries need RoPE.
  HEEDFUL_DEVICE bool run_items(Totals& totals) {
    wait_for_keys();
    // ptxas serialises a wgmma that is behind a branch, so the first iteration has a PV too, with a P of zeros. Its V
    // is the tile that comes next.
    for (;;) {
      const bool item_ends = tile_ + 1 == tiles_;
      const bool keys_arrived = issue_gemms(item_ends);
      const bool corrected = take_scores(item_ends);

      output_continues_ = tile_ != 0;
      if (output_continues_ && corrected) acc_.scale_rows(softmax_.correction);
      if (!output_continues_ && has_output_) finish_closed_item(totals);
      has_output_ = true;
      ++tile_;
      if (item_ends) {
        close_item();
        if (!open_item()) return false;
        if (problem_.rotary && !kConfig.general) return true;
        if (problem_.rotary) rotate_queries();  // A general kernel would spill on the way out and back.
      }
      if (kHasTwoKeyStages ? !keys_arrived : item_ends) wait_for_keys();
      if constexpr (kMayIdle) {
        is_idle_ ? pass_tiles() : run_inner_tiles();
      } else if constexpr (kHasInnerLoop) {
        run_inner_tiles();
      }
    }
  }

  // Turns the scores into P. Returns whether the accumulator needs rescaling.
  HEEDFUL_DEVICE bool take_scores(bool item_ends) {
    if (!kReleasesUnderSoftmax) release_keys(item_ends);
    if (kMayIdle && !arch::comes_first(!is_idle_)) {
      if (kReleasesUnderSoftmax) release_keys(item_ends);
      wait_for_pv();
      return false;
    }
    const tile::Elements visible = finish_scores();
    if (tile_ == 0) softmax_.estimate_row_max(scores_);
    if (kReleasesUnderSoftmax) release_keys(item_ends);
    return make_probs(visible);
  }

  // Takes this consumer's turns and releases its stages, up to the item's last tile, but computes nothing.
  HEEDFUL_DEVICE void pass_tiles() {
    static_assert(!kDefersRecycling);
    if (tile_ == 0) return;
#pragma unroll 1
    for (; tile_ < tiles_ - 1; ++tile_) {
      ping_pong_wait();
      ping_pong_arrive();
      keys_.advance();
      release_keys(false);
      wait_for_values();
      release_values();
      wait_for_keys();
    }
  }

  // Runs the same iterations without their branches, while the tile is an inner one and not its item's first or last.
  HEEDFUL_DEVICE void run_inner_tiles() {
    if (tile_ == 0 || !inner_.contains(tile_)) return;
    const int end = min(tiles_ - 1, inner_.first + inner_.count);
#pragma unroll 1
    for (; tile_ < end; ++tile_) {
      const bool keys_arrived = issue_gemms(false);
      release_keys(false);
      output_continues_ = true;
      if (make_probs({})) acc_.scale_rows(softmax_.correction);
      if (kHasTwoKeyStages && !keys_arrived) wait_for_keys();
    }
  }

  // Issues a tile's QK and the previous tile's PV, and waits for the scores. Returns the result of poll_next_keys.
  HEEDFUL_DEVICE bool issue_gemms(bool item_ends) {
    ping_pong_wait();
    issue_qk();
    recycle_buffers_if_deferred();
    bool keys_arrived = kDefersRecycling && poll_next_keys(item_ends);
    issue_pv();
    ping_pong_arrive();
    if (!kDefersRecycling) keys_arrived = poll_next_keys(item_ends);
    arch::wgmma_wait<1>(scores_.values);
    return keys_arrived;
  }

  // Consumers ping-pong on the tensor cores, so that one's softmax overlaps another's GEMMs. Named barrier 1 + c is
  // consumer c's: its 128 threads wait there, and the previous consumer's 128 arrive.
  HEEDFUL_DEVICE void ping_pong_wait() { arch::named_barrier_sync(1 + consumer_, 2 * arch::kWarpgroupThreads); }
  HEEDFUL_DEVICE void ping_pong_arrive() {
    arch::named_barrier_arrive(consumer_ == kConfig.consumers - 1 ? 1 : 2 + consumer_, 2 * arch::kWarpgroupThreads);
  }

  HEEDFUL_DEVICE tile::WarpRows own_rows() const {
    return {parameters_.call.packing(), problem_.rules, m_tile_, first_row_};
  }

  // `back` is 1 for the item that has closed.
  HEEDFUL_DEVICE ItemOf<kConfig>& item(uint32_t back = 0) const {
    return shared_.items[(item_number_ - back) % kConfig.item_stages()];
  }
  HEEDFUL_DEVICE auto& queries(uint32_t back = 0) const {
    return shared_.q[(item_number_ - back) % kConfig.query_buffers][consumer_];
  }
  HEEDFUL_DEVICE StageBarriers& query_barriers() const {
    return shared_.q_barriers[item_number_ % kConfig.query_buffers][consumer_];
  }

  HEEDFUL_DEVICE uint32_t closed_stage() const { return (item_number_ - 1) % kConfig.output_lag(); }
  HEEDFUL_DEVICE core::SoftmaxState& closed_state(int row) const {
    return shared_.states[closed_stage()][consumer_][first_row_ + tile::row_in_warp(row)];
  }

  HEEDFUL_DEVICE void wait_for_item() { query_barriers().full.wait(item_number_ / kConfig.query_buffers % 2); }

  HEEDFUL_DEVICE bool open_item() {
    tiles_ = arch::uniform(item().tiles);
    inner_ = {arch::uniform(item().inner.first), arch::uniform(item().inner.count)};
    if (tiles_ == 0) return false;
    tile_ = 0;
    if (kMayIdle) is_idle_ = !__any_sync(arch::kAllLanes, has_queries(parameters_, item().work, consumer_));
    softmax_scale_ = item().scale.softmax_scale;
    if constexpr (kConfig.general && !kConfig.sparse)
      alibi_.load(problem_.scoring.alibi_slopes, item().work, own_rows());
    if constexpr (kConfig.sparse && !kConfig.general) load_row_keys();
    softmax_.reset();
    is_optimistic_ = true;  // always, or the output's bits would depend on the previous item
    return true;
  }

  // Under a mask of documents a third of the tiles are edges, so what they have in common is worked out once.
  HEEDFUL_DEVICE void load_row_keys() {
    if (inner_.contains(0) && inner_.contains(tiles_ - 1)) return;
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row)
      row_keys_[row] = gpu::VisitedTiles::of(parameters_, item()).template row_keys<true>(own_rows(), item().work, row);
  }

  HEEDFUL_DEVICE void rotate_queries() {
    constexpr int kRowLanes = kConfig.dim == 64 ? 4 : 8;
    constexpr int kRowsAtOnce =
        kConfig.dim_v == 128 && !kConfig.converts_values() ? 4 : 1;  // what the free registers hold
    const core::WorkItem& work = item().work;
    const tile::Row row = own_rows().at(work, static_cast<int>(arch::per_lane(threadIdx.x) % tile::kWarpRows));
    const int32_t position = row.live ? tile::rotary_position(problem_.rotary, work, row) : -1;
    const auto channels_of = [&](int row_of_warp) {
      return [&, row_of_warp](int channel) {
        return queries().at(first_row_ + row_of_warp, channel * core::element_bytes(kConfig.score_type()));
      };
    };
    tile::rotate_rows<kRowLanes, kRowsAtOnce>(channels_of, kConfig.score_type(), problem_.rotary, position,
                                              parameters_.rotary_vectorized);
    arch::fence_async_proxy();
    arch::named_barrier_sync(own_barrier<kConfig>(consumer_), arch::kWarpgroupThreads);
  }

  HEEDFUL_DEVICE void wait_for_keys() { shared_.k_barriers[keys_.index()].full.wait(keys_.phase()); }

  HEEDFUL_DEVICE void wait_for_values() { shared_.v_barriers[values_.index()].full.wait(values_.phase()); }

  // Moves on to the next K tile. With only two stages it may not have arrived, so the wait is put off until it is
  // needed. Returns true if a poll has found it there.
  HEEDFUL_DEVICE bool poll_next_keys(bool item_ends) {
    keys_.advance();
    if (!kHasTwoKeyStages && !item_ends) wait_for_keys();
    return kPollsKeys && shared_.k_barriers[keys_.index()].full.has_completed(keys_.phase());
  }

  HEEDFUL_DEVICE void issue_qk() {
    const auto q = arch::SharedOperand::at(queries().address());
    const auto k = arch::SharedOperand::at(shared_.k[keys_.index()].address());
    arch::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kScoreSteps; ++step) {
      arch::wgmma<kConfig.score_type(), arch::Along::kK>(
          scores_.values, q.advanced(arch::step_along_rows<typename Buffers::QueryTile>(step)),
          k.advanced(arch::step_along_rows<typename Buffers::KeyTile>(step)), step > 0);
    }
    arch::wgmma_commit();
  }

  HEEDFUL_DEVICE void issue_pv() {
    wait_for_values();
    const auto v = arch::SharedOperand::at(shared_.v[values_.index()].address(), Buffers::ValueTile::kPanelBytes);
    arch::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Probs::kSteps; ++step) {
#pragma unroll
      for (int part = 0; part < kPvParts; ++part) {
        constexpr int kPartBytes = sizeof(typename Buffers::ValueTile) / kPvParts;
        arch::wgmma<kConfig.value_type(), arch::Along::kN>(
            reinterpret_cast<float (*)[kConfig.dim_v / 2 / kPvParts]>(acc_.values)[part], probs_.steps[step],
            v.advanced(arch::step_down_rows(step) + (part * kPartBytes)), output_continues_ || step > 0);
      }
    }
    arch::wgmma_commit();
  }

  HEEDFUL_DEVICE void release_keys(bool item_ends) {
    release(shared_.k_barriers[keys_.previous_index()].empty, parameters_.cluster);
    if (!kConfig.stages_output() && item_ends && arch::lane() == 0) query_barriers().empty.arrive();
  }

  HEEDFUL_DEVICE void wait_for_pv() {
    arch::wgmma_wait<0>(acc_.values);
    has_used_values_ = has_output_;
    if (!kDefersRecycling) recycle_buffers();
  }

  // Does what must happen between one PV's end and the next one's start: moves P into place, and releases V.
  HEEDFUL_DEVICE void recycle_buffers() {
    if (kHasSpareProbs) probs_.copy_from(spare_probs_);
    if (has_used_values_) release_values();
  }

  HEEDFUL_DEVICE void release_values() {
    release(shared_.v_barriers[values_.index()].empty, parameters_.cluster);
    values_.advance();
  }

  HEEDFUL_DEVICE void recycle_buffers_if_deferred() {
    if (kDefersRecycling) recycle_buffers();
  }

  // Returns a superset of the elements that are left visible.
  HEEDFUL_DEVICE tile::Elements finish_scores() {
    tile::Elements visible;
    const core::WorkItem& work = item().work;
    if constexpr (kConfig.listed) {
      sparse::SeenKeys::hide(scores_, shared_.found.at->seen(listed_tiles_++).read(own_rows()), item().scale.factor);
    } else if constexpr (kConfig.general && kConfig.sparse) {
      const int index = tile_of_iteration<kConfig>(tile_, tiles_);
      const core::KeyTile keys = work.tiles.at(index, kConfig.tile_keys);
      const auto visited = gpu::VisitedTiles::of(parameters_, item());
      const gpu::Square square = visited.square_of(keys);
      tile::Alibi alibi;  // There are no registers to keep it through the item.
      alibi.load(problem_.scoring.alibi_slopes, work, own_rows());
      tile::apply_score_terms(scores_, item().scale, alibi, problem_.scoring, own_rows(), work,
                              visited.place(keys, square), {visited.uniform_bias(square)});
      if (!inner_.contains(index)) visited.template hide<true>(scores_, own_rows(), work, keys);
    } else if constexpr (kConfig.general) {
      const int index = tile_of_iteration<kConfig>(tile_, tiles_);
      const core::KeyTile keys = work.tiles.at(index, kConfig.tile_keys);
      tile::apply_score_terms(scores_, item().scale, alibi_, problem_.scoring, own_rows(), work, keys);
      if (!inner_.contains(index)) tile::hide_invisible(scores_, own_rows(), work, keys);
    } else if (!inner_.contains(tile_)) {
      tile::apply_factor(scores_, item().scale.factor);
      const core::KeyTile keys = work.tiles.window.at(tile_, kConfig.tile_keys);
      if constexpr (kConfig.sparse) {
        const auto visited = gpu::VisitedTiles::of(parameters_, item());
        const auto keys_of = [&](int row) { return row_keys_[row]; };
        visible = visited.template visible<kConfig.tile_keys>(keys_of, own_rows(), work, keys);
        tile::keep_elements(scores_, visible);
      } else {
        tile::hide_outside_window(scores_, own_rows(), work.first_window, keys);
      }
    }
    return visible;
  }

  // Runs the softmax, and waits for the PV that reads the old P. Returns whether the accumulator needs rescaling.
  HEEDFUL_DEVICE bool make_probs(const tile::Elements& visible) {
    constexpr DType kType = kConfig.value_type();
    if (!kHasSpareProbs) wait_for_pv();
    Probs& next = kHasSpareProbs ? spare_probs_ : probs_;
    bool corrected = false;
    if (!is_optimistic_ ||
        !softmax_.template try_optimistic_update<kType, kRowSumInFp16>(scores_, softmax_scale_, visible, next)) {
      corrected = softmax_.update(scores_, softmax_scale_);
      next.template round_from<kType>(scores_);
    }
    // Score terms can move the maximum in every tile.
    if (kConfig.general) is_optimistic_ = !corrected;
    if (kHasSpareProbs) wait_for_pv();
    return corrected;
  }

  // All of the item's P is known by now, though its last PV has yet to start.
  HEEDFUL_DEVICE void close_item() {
    core::SoftmaxState states[tile::kLaneRows];
    softmax_.finish(states, softmax_scale_);
    ++item_number_;
    wait_for_item();  // after this, the epilogue warp has read the states that these replace
    publish_states(states);
  }

  HEEDFUL_DEVICE void publish_states(const core::SoftmaxState (&states)[tile::kLaneRows]) {
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      if (tile::quad_lane() == 0) closed_state(row) = states[row];
    }
    __syncwarp();
  }

  // Adds the earlier segments' totals to the closed item. Returns whether it was its rows' last segment.
  HEEDFUL_DEVICE bool add_earlier_segments(Totals& totals) {
    const plan::Segment segment = item(1).segment;
    if (__all_sync(arch::kAllLanes, segment.is_only())) return true;
    core::SoftmaxState states[] = {closed_state(0), closed_state(1)};
    if (item(1).work.poisoned != 0) states[0].row_sum = states[1].row_sum = core::kNaN;
    totals.add(states, acc_.values, segment.index == 0);
    __syncwarp();
    publish_states(states);
    return __all_sync(arch::kAllLanes, segment.is_last);
  }

  HEEDFUL_DEVICE void finish_closed_item(Totals& totals) {
    if (add_earlier_segments(totals) &&
        __any_sync(arch::kAllLanes, has_queries(parameters_, item(1).work, consumer_))) {
      // Where registers are short, a shuffle stops ptxas from keeping all that derives from the rows in registers.
      tile::WarpRows rows = own_rows();
      if (kRegisters < 232 || kConfig.dim > 128 || kConfig.general) rows.first_row = arch::uniform(rows.first_row);
      const core::WorkItem& work = item(1).work;
      if (__any_sync(arch::kAllLanes, work.is_split())) {
        rows.first_row = arch::uniform(rows.first_row);
        gpu::store_partial<false>(
            acc_, [&](int row) { return closed_state(row); }, parameters_.call, work, rows, work.first_channel);
      } else {
        store_output(rows);
      }
    }
    __syncwarp();
    if (arch::elect_one()) shared_.rows_finished[closed_stage()][consumer_].arrive();
  }

  HEEDFUL_DEVICE void store_output(const tile::WarpRows& rows) {
    const Item& closed = item(1);
    float factors[tile::kLaneRows];
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row)
      factors[row] = core::finish_row(closed_state(row), -core::kInfinity).factor;
    if (problem_.scoring.sink_logits || closed.work.poisoned != 0) {
#pragma unroll
      for (int row = 0; row < tile::kLaneRows; ++row) {
        factors[row] =
            tile::finish_row(closed_state(row), problem_, closed.work, rows.of_lane(closed.work, row)).factor;
      }
    }
#pragma unroll
    for (float& factor : factors) factor *= closed.out_factor;

    if (kConfig.general && !parameters_.output_in_chunks) {
      tile::store_elements(acc_, factors, problem_, closed.work, rows, closed.work.first_channel);
    } else if constexpr (kConfig.stages_output()) {
      auto scaled = acc_;
      scaled.scale_rows(factors);
      tile::store_in_tile<kConfig.type>(scaled, queries(1), rows.first_row);
      arch::fence_async_proxy();
    } else {
      tile::store_in_chunks<kConfig.type>(acc_, factors, problem_, closed.work, rows, closed.work.first_channel);
    }
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  Buffers& shared_;
  const int consumer_;
  const int m_tile_;
  const int first_row_;

  PipelineState<kConfig.key_stages> keys_;
  PipelineState<kConfig.value_stages> values_;
  uint32_t item_number_ = 0;  // the current item's position among this CTA's
  uint32_t listed_tiles_ = 0;
  int tile_;
  int tiles_;
  core::TileRange inner_;
  bool has_output_;        // true after the pipeline's first iteration
  bool has_used_values_;   // a V stage is yet to be released
  bool output_continues_;  // if false, the next PV overwrites the accumulator
  bool is_optimistic_;
  bool is_idle_;
  float softmax_scale_;
  tile::Alibi alibi_;
  core::KeyRange row_keys_[tile::kLaneRows];

  tile::Fragment<kConfig.tile_keys> scores_;
  Probs probs_;
  Probs spare_probs_;
  tile::Fragment<kConfig.dim_v> acc_;
  tile::OnlineSoftmax softmax_;
};

}  // namespace heedful::sm90::prefill
