// The kernel for prefill. Query rows lie along the vector lanes, a panel of a few vectors at a time:
//   scores[key][row] = K[key][channel] x queries[channel][row]
//   acc[channel][row] += V[key][channel] x probs[key][row]
// So the softmax never crosses lanes. `Products` holds the operands of both lines in its own form, and multiplies them.
// MLA's scores go on over the channels of V.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "cpu/kernels/panel.hpp"
#include "cpu/kernels/scores.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

template <class Products>
class ManyRows {
 public:
  static constexpr int kPanelRows = Products::kPanelRows;
  static constexpr int kRowMultiple = kPanelRows;
  static constexpr int kBlockRows = kMaxBlockRows;
  static constexpr int kHeldKeys = Products::kTileKeys;
  static constexpr int kMemoryBoundRows = Products::kMemoryBoundRows;
  static_assert(kMaxBlockRows % kPanelRows == 0);

  void attend(const Block& block, core::KeyRange keys, RowStates<float> states) {
    block_ = &block;
    dim_v_ = core::round_up(block.problem->shape.dim_v, Products::kOverrun);
    for (int head = 0; head < block.kv_heads; ++head) start_head(head);
    std::memset(acc_.data(), 0, sizeof(float) * first_row_of(block.kv_heads) * dim_v_);

    const CacheForm k(block, CacheKind::kKeys);
    const CacheForm v(block, CacheKind::kValues);
    KeyTiles tiles(block, keys, kHeldKeys);
    if (block.kv_heads > 1) load_in_memory_order(block, k, v, tiles.next());
    while (tiles.advance()) {
      const KeyTile& tile = tiles.current();
      const int count = tile.keys.size();
      Prefetchers next{prefetch(block, k, tiles.next()), prefetch(block, v, tiles.next())};
      for (int head = 0; head < block.kv_heads; ++head) {
        select_head(head);
        products_.set_keys(staging_.rows(block, k, tile, head), count, next);
        products_.set_values(staging_.rows(block, v, tile, head), count, next);
        for (int row = first_row_of(head); row < end_row_; row += kPanelRows) attend_tile(row, tile.keys, next);
      }
    }
    for (int head = 0; head < block.kv_heads; ++head) {
      select_head(head);
      for (int row = 0; row < block.rows; row += kLanes) {
        write_states(first_row_of(head) + row, states, (head * block.rows) + row);
      }
    }
  }

 private:
  struct PanelKeys {
    core::VisibleKeys reach;
    core::KeyRange plain;
    Masking masking;
  };

  // Here each head's rows start a panel.
  int first_row_of(int head) const { return head * core::round_up(block_->rows, kPanelRows); }

  // Readies the products for a KV head, and returns the factor of its queries.
  float select_head(int head) {
    const DotScale scale = dot_scale(*block_, block_->first_kv_head + head);
    products_.start(*block_, scale.product);
    end_row_ = first_row_of(head) + block_->rows;
    return scale.query;
  }

  void start_head(int head) {
    const float factor = select_head(head);
    const int first = first_row_of(head);
    for (int row = 0; row < core::round_up(block_->rows, kLanes); ++row) {
      rows_[first + row] = row_info(*block_, block_->first_kv_head + head, core::min(row, block_->rows - 1));
    }
    for (int row = first; row < end_row_; row += kLanes) start_rows(row, factor);
    for (int row = 0; row < block_->rows; row += kPanelRows) {
      const int last = core::min(row + kPanelRows, block_->rows) - 1;
      panel_keys_[(first + row) / kPanelRows] = {
          block_->reach(row, last), plain_keys(*block_, std::span(rows_).subspan(first + row, last - row + 1)),
          block_->masking(block_->first_kv_head + head, 1, row, last)};
    }
  }

  // Readies one vector of rows.
  void start_rows(int first, float factor) {
    const core::Problem& problem = *block_->problem;
    const int row_bytes = problem.shape.dim * core::element_bytes(problem.q.dtype);
    for (int lane = 0; lane < kLanes; ++lane) {
      const int ahead = first + lane + kRowsAhead;
      if (ahead < end_row_) prefetch_row(block_->row_of(problem.q, rows_[ahead].place), row_bytes);
      load_query(*block_, rows_[first + lane].place, factor, &by_row_[lane * kByRowStride]);
    }
    products_.set_queries(Term::kKeys, first, by_row_.data());
    if (problem.q_latent) {
      for (int lane = 0; lane < kLanes; ++lane) {
        load_latent_query(*block_, rows_[first + lane].place, factor, &by_row_[lane * kByRowStride]);
      }
      products_.set_queries(Term::kLatents, first, by_row_.data());
    }
    store(&row_max_[first], splat(kHidden));
    store(&row_sum_[first], Floats{});
  }

  void write_states(int first, RowStates<float> states, int first_state) const {
    const int count = core::min(kLanes, end_row_ - first);
    const float* acc = &acc_[panel_offset<kPanelRows>(first, dim_v_)];
    if constexpr (requires { &Products::write_row; }) {  // it keeps the accumulators in an order of its own
      for (int lane = 0; lane < count; ++lane) products_.write_row(acc, lane, states.values(first_state + lane));
    } else {
      for (int channel = 0; channel < block_->problem->shape.dim_v; channel += kLanes) {
        const auto rows = load_transposed(acc + (channel * kPanelRows), kPanelRows);
        for (int lane = 0; lane < count; ++lane) store(states.values(first_state + lane) + channel, rows[lane]);
      }
    }
    for (int lane = 0; lane < count; ++lane) {
      states.row_max(first_state + lane) = row_max_[first + lane] * products_.softmax_scale();
      states.row_sum(first_state + lane) = row_sum_[first + lane];
    }
  }

  void attend_tile(int first_row, core::KeyRange tile, Prefetchers& next) {
    const int last_row = core::min(first_row + kPanelRows, end_row_) - 1;
    const PanelKeys& panel = panel_keys_[first_row / kPanelRows];
    float* acc = &acc_[panel_offset<kPanelRows>(first_row, dim_v_)];
    for (const core::KeyRange run : {panel.reach.sinks, panel.reach.window}) {
      const core::KeyRange seen = panel.masking.spans.trimmed(overlap(run, tile));
      if (panel.masking.count_shown(seen) > 0)
        take_step({first_row, last_row, seen, seen.begin - tile.begin, scores_.data(), acc}, next);
    }
  }

  // The last panel of a block may be narrower.
  template <int Vectors = kPanelRows / kLanes>
  void take_step(const Step& step, Prefetchers& next) {
    if constexpr (Vectors > core::ceil_div(Products::kMinRows, kLanes)) {
      if (step.last_row - step.first_row < (Vectors - 1) * kLanes) return take_step<Vectors - 1>(step, next);
    }
    products_.template score<Vectors>(step, next);
    adjust_scores(step);
    const PerRow<Vectors> rescale = make_probs<Vectors>(step, next);
    products_.template accumulate<Vectors>(step, rescale, next);
  }

  [[gnu::noinline]] void adjust_scores(const Step& step) {
    const float softcap = block_->problem->scoring.softcap;
    if (softcap != 0.0F) apply_softcap(softcap, scores_.data(), step.keys.size() * kPanelRows);
    const PanelKeys& panel = panel_keys_[step.first_row / kPanelRows];
    const core::KeyRange plain = panel.masking.unaltered(overlap(panel.plain, step.keys));
    if (plain.size() == 0) return offset_scores(step, step.keys);
    offset_scores(step, {step.keys.begin, plain.begin});
    offset_scores(step, {plain.end, step.keys.end});
  }

  [[gnu::noinline]] void offset_scores(const Step& step, core::KeyRange keys) {
    if (keys.size() == 0) return;
    for (int row = step.first_row; row <= step.last_row; row += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        score_offsets(*block_, rows_[row + lane], keys, &by_row_[lane * kByRowStride]);
      }
      float* scores = &scores_[((keys.begin - step.keys.begin) * kPanelRows) + (row - step.first_row)];
      for (int key = 0; key < keys.size(); key += kLanes) {
        const auto offsets = load_transposed(&by_row_[key], kByRowStride);
#pragma GCC unroll 16
        for (int lane = 0; lane < kLanes; ++lane) {
          if (key + lane < keys.size()) add_offsets(scores + ((key + lane) * kPanelRows), offsets[lane]);
        }
      }
    }
  }

  // Turns a panel's scores into P. Returns the factors that its rows' accumulators now need.
  template <int Vectors>
  [[gnu::noinline]] PerRow<Vectors> make_probs(const Step& step, Prefetchers& next) {
    const PerRow<Vectors> largest = largest_scores<Vectors>(step);
    PerRow<Vectors> shift;
    for (int vector = 0; vector < Vectors; ++vector) shift[vector] = softmax_shift(largest[vector]);
    const PerRow<Vectors> total = products_.template set_probs<Vectors>(step, shift, next);
    PerRow<Vectors> rescale;
    for (int vector = 0; vector < Vectors; ++vector) {
      const int row = step.first_row + (vector * kLanes);
      rescale[vector] = exp_of_negative((load(&row_max_[row]) - shift[vector]) * products_.softmax_scale());
      store(&row_max_[row], largest[vector]);
      store(&row_sum_[row], (load(&row_sum_[row]) * rescale[vector]) + total[vector]);
    }
    return rescale;
  }

  // Returns the row_max so far. Several keys are taken at a time, to hide the latency of a comparison.
  template <int Vectors>
  HEEDFUL_RULE PerRow<Vectors> largest_scores(const Step& step) const {
    PerRow<Vectors> largest;
    for (int vector = 0; vector < Vectors; ++vector) {
      largest[vector] = load(&row_max_[step.first_row + (vector * kLanes)]);
    }
    const auto score = [&](int key, int vector) { return load(&scores_[(key * kPanelRows) + (vector * kLanes)]); };
    int key = 0;
    for (; key + 4 <= step.keys.size(); key += 4) {
      for (int vector = 0; vector < Vectors; ++vector) {
        const Floats first = larger(score(key, vector), score(key + 1, vector));
        const Floats second = larger(score(key + 2, vector), score(key + 3, vector));
        largest[vector] = larger(larger(first, second), largest[vector]);
      }
    }
    for (; key < step.keys.size(); ++key) {
      for (int vector = 0; vector < Vectors; ++vector) largest[vector] = larger(score(key, vector), largest[vector]);
    }
    return largest;
  }

  const Block* block_;
  int dim_v_;                                // padded
  int end_row_;                              // of the head in hand
  std::array<RowInfo, kMaxBlockRows> rows_;  // the last is repeated up to a whole vector
  std::array<PanelKeys, kMaxBlockRows / kPanelRows> panel_keys_;
  alignas(kLineBytes) std::array<float, kMaxBlockRows> row_max_;
  alignas(kLineBytes) std::array<float, kMaxBlockRows> row_sum_;
  alignas(kLineBytes) std::array<float, (kMaxTileKeys + Products::kOverrun) * kPanelRows> scores_;
  alignas(kLineBytes) std::array<float, kLanes * kByRowStride> by_row_;
  alignas(kLineBytes) std::array<float, kMaxBlockRows * kMaxDim> acc_;
  Products products_;
  Staging staging_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
