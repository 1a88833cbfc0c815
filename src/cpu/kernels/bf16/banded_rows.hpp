// The kernel for decode over a BF16 cache with too many rows for FewRows to keep up with memory, and too few to pay for
// the copy of ManyRows. It takes one KV head at a time through a short tile, while it fetches the next tile's tokens as
// they lie in memory. As on a GPU, P is rounded to BF16.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "cpu/kernels/bf16/band_products.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

class BandedRows {
 public:
  static constexpr int kPanelRows = kMaxBandedRows;
  static constexpr int kRowMultiple = kBandRows;
  static constexpr int kBlockRows = 128;
  // A tile has enough keys to hide the loads and stores of the accumulators. The first tile of a task is not
  // prefetched, so more keys would cost more.
  static constexpr int kHeldKeys = 32;
  static constexpr int kMemoryBoundRows = kPanelRows;

  void attend(const Block& block, core::KeyRange keys, RowStates<float> states) {
    const core::Problem& problem = *block.problem;
    block_ = &block;
    bands_ = core::ceil_div(block.rows, kBandRows);
    key_lines_ = problem.shape.dim / kLineNumbers;
    value_lines_ = problem.shape.dim_v / kLineNumbers;
    query_lines_ = key_lines_ + (problem.q_latent ? value_lines_ : 0);
    for (int head = 0; head < block.kv_heads; ++head) start_head(head);
    plain_ = plain_keys(block, std::span(rows_).first(block.rows));
    attend_tiles(keys);
    for (int head = 0; head < block.kv_heads; ++head) write_states(head, states);
  }

 private:
  static constexpr int kMaxBands = kPanelRows / kBandRows;
  static constexpr int kBlockBands = kBlockRows / kBandRows;
  static constexpr int kMaxLines = kMaxDim / kLineNumbers;
  static constexpr int kLinePairs = (kHeldKeys / 2) + 1;  // the spare one keeps the lines off each other's cache sets

  int padded_rows() const { return bands_ * kBandRows; }
  Floats* queries_of(int head) { return &queries_[head * query_lines_ * kLineQuads * bands_]; }
  Interleaved* acc_of(int head, int line) { return &acc_[((head * value_lines_) + line) * padded_rows()]; }
  RowInfo& row_of(int head, int row) { return rows_[(head * block_->rows) + row]; }

  // The last row is repeated up to a whole band.
  void start_head(int head) {
    const core::Problem& problem = *block_->problem;
    const DotScale scale = dot_scale(*block_, block_->first_kv_head + head);
    scales_[head] = scale.product;
    alignas(kLineBytes) std::array<float, 2 * kMaxDim> query;
    for (int row = 0; row < padded_rows(); ++row) {
      if (row < block_->rows) {
        const RowInfo& info = row_of(head, row) = row_info(*block_, block_->first_kv_head + head, row);
        load_query(*block_, info.place, scale.query, query.data());
        if (problem.q_latent) load_latent_query(*block_, info.place, scale.query, &query[problem.shape.dim]);
      }
      keep_query(query.data(), reinterpret_cast<Quad*>(queries_of(head)) + row);
    }
    for (int band = head * bands_; band < (head + 1) * bands_; ++band) softmaxes_[band].reset();
    std::memset(acc_of(head, 0), 0, sizeof(Interleaved) * value_lines_ * padded_rows());
  }

  // Its factor is a power of two, so it loses nothing in BF16.
  void keep_query(const float* query, Quad* to) const {
    const int stride = padded_rows();
    for (const float* end = query + (query_lines_ * kLineNumbers); query != end; query += kLanes, to += 2 * stride) {
      const auto quads = bits_as<std::array<Quad, 2>>(round_to_bfloat16(load(query)));
      store(to, quads[0]);
      store(to + stride, quads[1]);
    }
  }

  void write_states(int head, RowStates<float> states) {
    for (int row = 0; row < block_->rows; ++row) {
      const int index = (head * block_->rows) + row;
      for (int line = 0; line < value_lines_; ++line) {
        float* const channels = states.values(index) + (line * kLineNumbers);
        store(channels, acc_of(head, line)[row]);
        reorder_two<Order::kAsStored>(DType::kBFloat16, channels);
      }
      softmaxes_[(head * bands_) + (row / kBandRows)].write(row % kBandRows, states, index);
    }
  }

  template <int Bands = kMaxBands>
  void attend_tiles(core::KeyRange keys) {
    if constexpr (Bands > core::ceil_div(kMinBandedRows, kBandRows)) {
      if (bands_ < Bands) return attend_tiles<Bands - 1>(keys);
    }
    const Block& block = *block_;
    const CacheForm k(block, CacheKind::kKeys);
    const CacheForm v(block, CacheKind::kValues);
    KeyTiles tiles(block, keys, kHeldKeys);
    load_in_memory_order(block, k, v, tiles.next());
    while (tiles.advance()) {
      const KeyTile& tile = tiles.current();
      const int quads = core::ceil_div(tile.keys.size(), kQuad);
      const core::KeyRange plain = tiles.unaltered(plain_);
      Prefetchers next{prefetch(block, k, tiles.next()), prefetch(block, v, tiles.next())};
      for (int head = 0; head < block.kv_heads; ++head) {
        score<Bands>(head, staging_.rows(block, k, tile, head), v.rows(tile, head), quads, next);
        adjust_scores(block, std::span(&row_of(head, 0), block.rows), tile.keys, plain,
                      {reinterpret_cast<Quad*>(scores_.data()), quads, padded_rows()},
                      [](int quad, int lane) { return (quad * kQuad) + lane; });
        make_probs<Bands>(head, quads);
        sum_values<Bands>(head, quads, next.values);
      }
    }
  }

  // The products with V, in MLA, add to those with K. V is paired here, where the products hide the wait for its rows.
  template <int Bands>
  [[gnu::noinline]] void score(int head, HeadRows keys, HeadRows values, int quads, Prefetchers& next) {
    const Floats* const queries = queries_of(head);
    const Floats* const latent_queries = queries + (key_lines_ * kLineQuads * Bands);
    const int latent_lines = query_lines_ - key_lines_;
    for (int quad = 0; quad < quads; ++quad) {
      BandDots<Bands> dots;
      dots.add(keys, quad * kQuad, key_lines_, queries, next.keys);
      dots.add(values, quad * kQuad, latent_lines, latent_queries, next.values);
      dots.write(scales_[head], &scores_[quad * Bands]);
      interleave_values(values, quad * kQuad, value_lines_, &values_[quad * kQuadPairs], kLinePairs);
    }
  }

  // Turns a head's scores into P, and notes the factors that its accumulators now need. The row_sum adds up P
  // before it is rounded, which keeps the LSE exact.
  template <int Bands>
  [[gnu::noinline]] void make_probs(int head, int quads) {
    std::array<BandSoftmax, Bands> softmaxes;
    std::array<Floats, Bands> largest;
    for (int band = 0; band < Bands; ++band) {
      softmaxes[band] = softmaxes_[(head * Bands) + band];
      largest[band] = softmaxes[band].largest();
    }
    for (int quad = 0; quad < quads; ++quad) {
      for (int band = 0; band < Bands; ++band) largest[band] = larger(scores_[(quad * Bands) + band], largest[band]);
    }
    std::array<Floats, Bands> shift;
    for (int band = 0; band < Bands; ++band) {
      const BandSoftmax::Step step = softmaxes[band].raise_to(largest[band]);
      shift[band] = step.shift;
      store(&rescales_[band * kBandRows], step.rescale);
    }
    for (int quad = 0; quad < quads; ++quad) {
      for (int band = 0; band < Bands; ++band) {
        const int vector = (quad * Bands) + band;
        const Floats probs = power_of_two((scores_[vector] - shift[band]) * core::kLog2E);
        softmaxes[band].add(probs);
        store(&probs_[vector * kBandRows], round_to_bfloat16(probs));
      }
    }
    for (int band = 0; band < Bands; ++band) softmaxes_[(head * Bands) + band] = softmaxes[band];
  }

  template <int Bands>
  [[gnu::noinline]] void sum_values(int head, int quads, Prefetcher& next) {
    constexpr int kAllRows = Bands * kBandRows;
    constexpr int kRows = 2 * kAllRows < kVectorRegisters ? kAllRows : kAllRows / 2;  // so that `acc` fits in registers
    Interleaved* to = acc_of(head, 0);
    for (int line = 0; line < value_lines_; ++line) {
#pragma GCC unroll 1
      for (int row = 0; row < kAllRows; row += kRows, to += kRows) {
        LineAcc<kRows, kAllRows> acc(to, &rescales_[row]);
        acc.add(&values_[line * kLinePairs], &probs_[row], quads, next);
        acc.write(to);
      }
    }
  }

  const Block* block_;
  int bands_;  // of each KV head
  int key_lines_;
  int value_lines_;
  int query_lines_;  // with MLA's latents
  core::KeyRange plain_;
  std::array<float, kBlockBands> scales_;  // by head
  std::array<RowInfo, kBlockRows> rows_;
  std::array<BandSoftmax, kBlockBands> softmaxes_;
  // The next four are of the head and tile in hand.
  std::array<Floats, kHeldKeys / kQuad * kMaxBands> scores_;  // [four keys][band]
  std::array<Interleaved, kMaxLines * kLinePairs> values_;    // [line][pair of keys]
  alignas(kLineBytes) std::array<QuadProbs, kHeldKeys / kQuad * kPanelRows> probs_;
  alignas(kLineBytes) std::array<Quad, kPanelRows> rescales_;
  std::array<Floats, kBlockBands * kMaxLines * kLineQuads> queries_;  // MLA's longer ones are of one KV head
  std::array<Interleaved, kBlockRows * kMaxLines> acc_;               // [head][line][row]
  Staging staging_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
