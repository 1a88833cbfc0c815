// The kernel for decode, where each key is used too few times to be worth a copy. A block takes several KV heads
// through each tile, so that it reads whole tokens, as they lie in memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "cpu/kernels/bands.hpp"
#include "cpu/kernels/sweep_keys.hpp"
#include "cpu/kernels/sweep_values.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// With more rows than this, filling the lanes of ManyRows pays for its copy.
inline constexpr int kFewRows = core::min(2 * kLanes, 16);

class FewRows {
 public:
  static constexpr int kPanelRows = kFewRows;
  static constexpr int kRowMultiple = 1;
  // Each token needs the queries or the accumulators of them all, which should take a small part of L2.
  static constexpr int kBlockRows = 128;
  static constexpr int kHeldKeys = kMaxDepth * kStripKeys;
  static constexpr int kMemoryBoundRows = kFewRows / 2;

  void attend(const Block& block, core::KeyRange keys, RowStates<float> states) {
    const core::Problem& problem = *block.problem;
    block_ = &block;
    for (int head = 0; head < block.kv_heads; ++head) start_head(head, states);
    for (int band = 0; band < band_count(); ++band) softmaxes_[band].reset();
    const core::KeyRange plain = plain_keys(block, std::span(rows_).first(block.rows));

    Strips k(block, CacheKind::kKeys);
    Strips v(block, CacheKind::kValues);
    for (KeyTiles tiles(block, keys); tiles.advance();) {
      k.start_tile(tiles);
      v.start_tile(tiles);
      if (problem.shape.dim != 0) score(k, queries_.data());
      if (problem.q_latent) score(v, latent_queries_.data());
      const int strips = k.count();
      adjust_scores(block, std::span(rows_).first(block.all_rows()), tiles.current().keys, tiles.unaltered(plain),
                    {score_quads(), strips, strip_bands() * kBandRows},
                    [strips](int strip, int stream) { return strip_key(strips, strip, stream); });
      make_probs(strips);
      sum_values(v);
      add_tile_acc(states);
    }
    for (int row = 0; row < block.all_rows(); ++row) {
      reorder<Order::kAsStored>(read_type(problem), group_rows(row % block.rows), states.values(row), value_vectors());
      softmaxes_[row / kBandRows].write(row % kBandRows, states, row);
    }
  }

 private:
  static constexpr int kBlockBands = kBlockRows / kBandRows;
  static constexpr int kMaxRowVectors = kMaxDim / kLanes;

  int band_count() const { return core::ceil_div(block_->all_rows(), kBandRows); }
  // The count is odd, to keep a band's scores off each other's cache sets.
  int64_t strip_bands() const { return band_count() | 1; }
  int value_vectors() const { return core::ceil_div(block_->problem->shape.dim_v, kLanes); }
  Quad* score_quads() { return reinterpret_cast<Quad*>(scores_.data()); }

  // The size of the group that holds this row of a KV head. That is also the distance between the row's vectors.
  int group_rows(int row) const { return core::min(block_->rows - row + (row % kGroupRows), kGroupRows); }
  int first_vector(int head, int row, int row_vectors) const {
    return (((head * block_->rows) + row - (row % kGroupRows)) * row_vectors) + (row % kGroupRows);
  }

  // Whether queries of this dim are kept in BF16, for Paired. Their factor is a power of two, so they lose nothing.
  bool is_paired(int dim) const {
    return kHasPairedDots && read_type(*block_->problem) == DType::kBFloat16 && dim % (2 * kLanes) == 0;
  }
  int query_vectors(int dim) const { return core::ceil_div(dim, is_paired(dim) ? 2 * kLanes : kLanes); }

  void keep_query(FloatRow& query, int dim, int head, int row, Floats* queries) const {
    const int vectors = query_vectors(dim);
    if (is_paired(dim)) {
      store_floats(query.data(), 1.0F, dim, query.data(), DType::kBFloat16);  // in place
    } else {
      reorder<Order::kAsRead>(read_type(*block_->problem), group_rows(row), query.data(), vectors);
    }
    Floats* const to = queries + first_vector(head, row, vectors);
    const int64_t stride = group_rows(row);
    for (int vector = 0; vector < vectors; ++vector) to[vector * stride] = load(&query[vector * kLanes]);
  }

  void start_head(int head, RowStates<float> states) {
    const core::Problem& problem = *block_->problem;
    const DotScale scale = dot_scale(*block_, block_->first_kv_head + head);
    alignas(kLineBytes) FloatRow query;
    for (int row = 0; row < block_->rows; ++row) {
      const int index = (head * block_->rows) + row;
      rows_[index] = row_info(*block_, block_->first_kv_head + head, row);
      scales_[index] = scale.product - Quad{};
      load_query(*block_, rows_[index].place, scale.query, query.data());
      keep_query(query, problem.shape.dim, head, row, queries_.data());
      if (problem.q_latent) {
        load_latent_query(*block_, rows_[index].place, scale.query, query.data());
        keep_query(query, problem.shape.dim_v, head, row, latent_queries_.data());
      }
      std::memset(states.values(index), 0, value_vectors() * sizeof(Floats));
    }
  }

  [[gnu::noinline]] void multiply(Strips& strips, const Products& products, Floats* vectors, int row_vectors) {
    // MLA's scores go on over V, or start there if it has no rope part.
    const bool adds = strips.cache().kind == CacheKind::kValues && block_->problem->shape.dim != 0;
    const Operands operands{vectors, score_quads(), scales_.data(), row_vectors, strip_bands() * kBandRows, adds};
    const auto& by_rows = products[depth_for(block_->rows) - 1];
    const Product whole = by_rows.back();
    const Product rest = by_rows[group_rows(block_->rows - 1) - 1];
    strips.sweep(
        staging_, [&](const Sweep& sweep) { whole(sweep, operands); },
        [&](const Sweep& sweep) { rest(sweep, operands); });
  }

  void score(Strips& strips, Floats* queries) {
    const int vectors = query_vectors(strips.cache().dim);
#ifdef __AVX512BF16__
    if (is_paired(strips.cache().dim)) return multiply(strips, kProducts<KeyProduct, Paired>, queries, vectors);
#endif
    with_float_type(strips.cache().type,
                    [&](auto type) { multiply(strips, kProducts<KeyProduct, Converted<type()>>, queries, vectors); });
  }

  void sum_values(Strips& strips) {
    with_float_type(strips.cache().type, [&](auto type) {
      multiply(strips, kProducts<ValueProduct, Converted<type()>>, tile_acc_.data(), value_vectors());
    });
  }

  // Turns the scores into P, and notes the factors that the accumulators now need.
  [[gnu::noinline]] void make_probs(int strips) {
    const int64_t stride = strip_bands();
    for (int band = 0; band < band_count(); ++band) {
      Floats* const scores = &scores_[band];
      BandSoftmax softmax = softmaxes_[band];
      Floats largest = softmax.largest();
      for (int64_t at = 0; at < strips * stride; at += 2 * stride)
        largest = larger(larger(scores[at], scores[at + stride]), largest);
      const auto [shift, rescale] = softmax.raise_to(largest);
      Floats total{};
#pragma GCC unroll 2
      for (int64_t at = 0; at < strips * stride; at += stride)
        total += scores[at] = exp_of_negative(scores[at] - shift);
      softmax.add(total);
      softmaxes_[band] = softmax;
      store(&rescales_[band * kBandRows], rescale);
    }
  }

  // A tile is summed from zero and then added, so that rounding errors grow with the tiles and not with the keys.
  [[gnu::noinline]] void add_tile_acc(RowStates<float> states) {
    const int vectors = value_vectors();
    const float load_scale = load_scale_of(read_type(*block_->problem));
    for (int head = 0, index = 0; head < block_->kv_heads; ++head) {
      for (int row = 0; row < block_->rows; ++row, ++index) {
        const float rescale = rescales_[index][0];
        const int stride = group_rows(row);
        float* acc = states.values(index);
        Floats* tile_acc = &tile_acc_[first_vector(head, row, vectors)];
        for (int vector = 0; vector < vectors; ++vector, acc += kLanes, tile_acc += stride) {
          store(acc, (load(acc) * rescale) + (*tile_acc * load_scale));
          *tile_acc = Floats{};
        }
      }
    }
  }

  const Block* block_;
  std::array<RowInfo, kBlockRows> rows_;
  std::array<Quad, kBlockRows + kBandRows> scales_;  // a band may be read from the last row on
  std::array<Quad, kBlockRows> rescales_;
  std::array<BandSoftmax, kBlockBands> softmaxes_;
  alignas(kLineBytes) std::array<Floats, kTileStrips*(kBlockBands + 1)> scores_;  // then P
  alignas(kLineBytes) std::array<Floats, kBlockRows * kMaxRowVectors> tile_acc_;  // zero between tiles
  alignas(kLineBytes) std::array<Floats, kBlockRows * kMaxRowVectors> queries_;
  alignas(kLineBytes) std::array<Floats, kFewRows * kMaxRowVectors> latent_queries_;  // MLA has one KV head
  Staging staging_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
