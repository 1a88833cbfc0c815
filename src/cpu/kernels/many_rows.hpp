// The kernel for prefill. Query rows lie along the vector lanes, a panel of a few vectors at a time:
//   scores[key][row] = K[key][channel] x queries[channel][row]
//   sums[channel][row] += V[key][channel] x weights[key][row]
// So K and V are only ever broadcast and need no transposing, and the softmax never crosses lanes. MLA's scores go on
// over the channels of V, whose widened tile thus serves both products.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "cpu/kernels/key_tiles.hpp"
#include "cpu/kernels/scores.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// Without FMA a product needs a register of its own, which leaves room for two vectors.
inline constexpr int kPanelVectors = kLanes == 4 && kVectorRegisters == 16 ? 2 : 3;
inline constexpr int kPanelRows = kPanelVectors * kLanes;
static_assert(kMaxBlockRows % kPanelRows == 0);

class ManyRows {
 public:
  void attend(const Block& block, core::KeyRange keys, RowStates<float> states) {
    const core::Shape& shape = block.problem->shape;
    block_ = &block;
    dim_ = core::round_up(shape.dim, kLanes);
    dim_v_ = core::round_up(shape.dim_v, kTallestTile);
    latent_dim_ = block.problem->q_latent ? core::round_up(shape.dim_v, kLanes) : 0;
    scale_ = dot_scale(block, block.first_kv_head);
    for (int row = 0; row < core::round_up(block.rows, kLanes); ++row) {
      rows_[row] = row_info(block, block.first_kv_head, core::min(row, block.rows - 1));
    }
    for (int row = 0; row < block.rows; row += kLanes) start_rows(row);
    std::memset(sums_.data(), 0, sizeof(float) * core::round_up(block.rows, kPanelRows) * dim_v_);

    for (KeyTiles tiles(block, keys, kTileKeys); tiles.advance();) {
      const KeyTile& tile = tiles.current();
      widen(stage_.keys(block, tile, 0), block.problem->k.dtype, tile.keys.size(), shape.dim, keys_.data());
      widen(stage_.values(block, tile, 0), block.problem->v.dtype, tile.keys.size(), shape.dim_v, values_.data());
      Prefetchers next{prefetch_keys(block, tiles.next()), prefetch_values(block, tiles.next())};
      for (int row = 0; row < block.rows; row += kPanelRows) {
        const int last = core::min(row + kPanelRows, block.rows) - 1;
        const core::VisibleKeys reach = core::reachable_keys(block.problem->rules, rows_[row].position,
                                                             rows_[last].position, block.sequence->len_k);
        for (const core::KeyRange run : {reach.sinks, reach.window}) {
          const core::KeyRange seen = overlap(run, tile.keys);
          if (seen.size() > 0) attend_panel({row, last, seen, seen.begin - tile.keys.begin}, next);
        }
      }
    }
    for (int row = 0; row < block.rows; row += kLanes) write_states(row, states);
  }

 private:
  static constexpr int kTileKeys = kMaxTileKeys;
  // A register tile is kHeight keys or channels by a panel's vectors. Eight sums or more hide the latency of an FMA.
  static constexpr int kTallestTile = 8;
  template <int Vectors>
  static constexpr int kHeight = kVectorRegisters == 32 || Vectors == 1 ? kTallestTile : 4;

  // A widened tile is [channel / kStrip][key][channel % kStrip], so both products read it at fixed strides. The spare
  // keys take a register tile's overrun, and keep the strips off each other's cache sets.
  static constexpr int kStrip = kLineFloats;
  static constexpr int64_t kStripFloats = int64_t{kTileKeys + kTallestTile + 1} * kStrip;
  using WideTile = std::array<float, kStripFloats*(kMaxDim / kStrip)>;
  static constexpr int64_t strip_offset(int channel) {
    return ((channel / kStrip) * kStripFloats) + (channel % kStrip);
  }

  // One panel's rows against some of a tile's keys.
  struct Step {
    int first_row;
    int last_row;
    core::KeyRange keys;
    int tile_offset;
  };

  struct Prefetchers {
    Prefetcher keys;
    Prefetcher values;
  };

  template <int Vectors>
  using RegisterTile = std::array<std::array<Floats, Vectors>, kHeight<Vectors>>;

  // Where `row` lies in a [panel][channel][row] array of `dim` channels.
  static int64_t panel_offset(int row, int dim) {
    return (int64_t{row / kPanelRows} * dim * kPanelRows) + (row % kPanelRows);
  }

  // Readies one vector of rows.
  void start_rows(int first) {
    const core::Problem& problem = *block_->problem;
    const int row_bytes = problem.shape.dim * core::element_bytes(problem.q.dtype);
    for (int lane = 0; lane < kLanes; ++lane) {
      const int ahead = first + lane + kRowsAhead;
      if (ahead < block_->rows) prefetch_row(block_->row_of(problem.q, rows_[ahead].place), row_bytes);
      load_query(*block_, rows_[first + lane].place, scale_.query, &by_row_[lane * kByRowStride]);
    }
    transpose_queries(dim_, queries_.data() + panel_offset(first, dim_));
    if (problem.q_latent) {
      for (int lane = 0; lane < kLanes; ++lane) {
        load_latent_query(*block_, rows_[first + lane].place, scale_.query, &by_row_[lane * kByRowStride]);
      }
      transpose_queries(latent_dim_, latent_queries_.data() + panel_offset(first, latent_dim_));
    }
    store(&largest_[first], splat(kHidden));
    store(&total_[first], Floats{});
  }

  void transpose_queries(int dim, float* to) const {
    for (int channel = 0; channel < dim; channel += kLanes) {
      const auto columns = load_transposed(&by_row_[channel], kByRowStride);
      for (int lane = 0; lane < kLanes; ++lane) store(to + ((channel + lane) * kPanelRows), columns[lane]);
    }
  }

  void write_states(int first, RowStates<float> states) const {
    const int count = core::min(kLanes, block_->rows - first);
    const float* sums = &sums_[panel_offset(first, dim_v_)];
    for (int channel = 0; channel < dim_v_; channel += kLanes) {
      const auto rows = load_transposed(sums + (channel * kPanelRows), kPanelRows);
      for (int lane = 0; lane < count; ++lane) store(states.values(first + lane) + channel, rows[lane]);
    }
    for (int row = first; row < first + count; ++row) {
      states.reference(row) = largest_[row];
      states.sum(row) = total_[row];
    }
  }

  [[gnu::noinline]] static void widen(HeadRows rows, DType type, int count, int dim, float* to) {
    with_float_type(type, [=](auto tag) {
      constexpr int64_t kBytes = core::element_bytes(tag());
      for (int key = 0; key < count; ++key) {
        const std::byte* from = rows[key];
        const std::byte* ahead = rows[core::min(key + kRowsAhead, count - 1)];
        float* strip = to + (key * kStrip);
        for (int channel = 0; channel < dim; channel += kStrip, strip += kStripFloats) {
          __builtin_prefetch(ahead + (channel * kBytes));
          for (int lane = 0; lane < kStrip && channel + lane < dim; lane += kLanes) {
            store(strip + lane, load_as_floats<tag()>(from + ((channel + lane) * kBytes)));
          }
        }
      }
    });
  }

  // The last panel of a block may be narrower.
  template <int Vectors = kPanelVectors>
  void attend_panel(const Step& step, Prefetchers& next) {
    if constexpr (Vectors > 1) {
      if (step.last_row - step.first_row < (Vectors - 1) * kLanes) return attend_panel<Vectors - 1>(step, next);
    }
    score<Vectors>(step, next.keys);
    adjust_scores(step);
    accumulate<Vectors>(step, weigh<Vectors>(step), next.values);
  }

  // tile[i][row] += scalars[i x Across + n x Along] x panel[n][row], over n < count.
  template <int Vectors, int Across, int Along>
  HEEDFUL_RULE static void multiply(const float* scalars, const float* panel, int count, RegisterTile<Vectors>& tile) {
#pragma GCC unroll 2
    for (int n = 0; n < count; ++n, scalars += Along, panel += kPanelRows) {
      std::array<Floats, Vectors> rows;
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector) rows[vector] = load(panel + (vector * kLanes));
#pragma GCC unroll 8
      for (int i = 0; i < kHeight<Vectors>; ++i) {
        const Floats scalar = splat(scalars[i * Across]);
#pragma GCC unroll 4
        for (int vector = 0; vector < Vectors; ++vector) tile[i][vector] += scalar * rows[vector];
      }
    }
  }

  // Adds the dot products of a panel's queries with the keys of a widened tile, from the one at `strip` on.
  template <int Vectors>
  HEEDFUL_RULE static void add_dots(const float* strip, const float* queries, int dim, RegisterTile<Vectors>& tile) {
    for (int channel = 0; channel < dim; channel += kStrip, strip += kStripFloats) {
      multiply<Vectors, kStrip, 1>(strip, queries + (channel * kPanelRows), core::min(kStrip, dim - channel), tile);
    }
  }

  template <int Vectors>
  [[gnu::noinline]] void score(const Step& step, Prefetcher& next) {
    const int dim = dim_;
    const int latent_dim = latent_dim_;
    const float* queries = &queries_[panel_offset(step.first_row, dim)];
    const float* latent_queries = &latent_queries_[panel_offset(step.first_row, latent_dim)];
    for (int key = 0; key < step.keys.size(); key += kHeight<Vectors>) {
      next.fetch(4);
      RegisterTile<Vectors> tile{};
      const int first_float = (step.tile_offset + key) * kStrip;
      add_dots<Vectors>(&keys_[first_float], queries, dim, tile);
      add_dots<Vectors>(&values_[first_float], latent_queries, latent_dim, tile);
      const Floats scale = splat(scale_.product);
      float* scores = &scores_[key * kPanelRows];
#pragma GCC unroll 8
      for (int i = 0; i < kHeight<Vectors>; ++i) {
#pragma GCC unroll 4
        for (int vector = 0; vector < Vectors; ++vector) {
          store(scores + (i * kPanelRows) + (vector * kLanes), tile[i][vector] * scale);
        }
      }
    }
  }

  [[gnu::noinline]] void adjust_scores(const Step& step) {
    const float softcap = block_->problem->scoring.softcap;
    if (softcap != 0.0F) apply_softcap(softcap, scores_.data(), step.keys.size() * kPanelRows);
    const core::KeyRange plain = overlap(plain_keys(*block_, rows_[step.first_row], rows_[step.last_row]), step.keys);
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

  // Turns a panel's scores into weights. Returns the factors that its rows' earlier sums now need.
  template <int Vectors>
  [[gnu::noinline]] std::array<Floats, Vectors> weigh(const Step& step) {
    float* const end = &scores_[step.keys.size() * kPanelRows];
    std::array<Floats, Vectors> largest;
    for (int vector = 0; vector < Vectors; ++vector)
      largest[vector] = load(&largest_[step.first_row + (vector * kLanes)]);
    for (const float* scores = scores_.data(); scores != end; scores += kPanelRows) {
      for (int vector = 0; vector < Vectors; ++vector) {
        largest[vector] = larger(load(scores + (vector * kLanes)), largest[vector]);
      }
    }
    std::array<Floats, Vectors> shift;
    for (int vector = 0; vector < Vectors; ++vector) shift[vector] = softmax_shift(largest[vector]);
    std::array<Floats, Vectors> total{};
    for (float* scores = scores_.data(); scores != end; scores += kPanelRows) {
      for (int vector = 0; vector < Vectors; ++vector) {
        const Floats weights = exp_of_negative(load(scores + (vector * kLanes)) - shift[vector]);
        store(scores + (vector * kLanes), weights);
        total[vector] += weights;
      }
    }
    std::array<Floats, Vectors> rescale;
    for (int vector = 0; vector < Vectors; ++vector) {
      const int row = step.first_row + (vector * kLanes);
      rescale[vector] = exp_of_negative(load(&largest_[row]) - shift[vector]);
      store(&largest_[row], largest[vector]);
      store(&total_[row], (load(&total_[row]) * rescale[vector]) + total[vector]);
    }
    return rescale;
  }

  // A tile is summed from zero and then added, so that rounding errors grow with the tiles and not with the keys.
  template <int Vectors>
  [[gnu::noinline]] void accumulate(const Step& step, const std::array<Floats, Vectors>& rescale, Prefetcher& next) {
    float* sums = &sums_[panel_offset(step.first_row, dim_v_)];
    for (int channel = 0; channel < dim_v_; channel += kHeight<Vectors>) {
      next.fetch(4);
      RegisterTile<Vectors> tile{};
      const float* values = &values_[strip_offset(channel) + (step.tile_offset * kStrip)];
      multiply<Vectors, 1, kStrip>(values, scores_.data(), step.keys.size(), tile);
#pragma GCC unroll 8
      for (int i = 0; i < kHeight<Vectors>; ++i) {
#pragma GCC unroll 4
        for (int vector = 0; vector < Vectors; ++vector) {
          float* sum = sums + ((channel + i) * kPanelRows) + (vector * kLanes);
          store(sum, (load(sum) * rescale[vector]) + tile[i][vector]);
        }
      }
    }
  }

  static constexpr int64_t kByRowStride = kMaxDim + kLineFloats;

  const Block* block_;
  int dim_;  // all three padded
  int dim_v_;
  int latent_dim_;  // 0 but in MLA
  DotScale scale_;
  std::array<RowInfo, kMaxBlockRows> rows_;  // the last is repeated up to a whole vector
  alignas(kLineBytes) std::array<float, kMaxBlockRows> largest_;
  alignas(kLineBytes) std::array<float, kMaxBlockRows> total_;                             // of the weights
  alignas(kLineBytes) std::array<float, (kTileKeys + kTallestTile) * kPanelRows> scores_;  // then the weights
  alignas(kLineBytes) std::array<float, kLanes * kByRowStride> by_row_;  // on its way to be transposed
  alignas(kLineBytes) std::array<float, kMaxBlockRows * kMaxDim> queries_;
  alignas(kLineBytes) std::array<float, kMaxBlockRows * kMaxDim> latent_queries_;
  alignas(kLineBytes) std::array<float, kMaxBlockRows * kMaxDim> sums_;
  alignas(kLineBytes) WideTile keys_;
  alignas(kLineBytes) WideTile values_;
  Stage stage_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
