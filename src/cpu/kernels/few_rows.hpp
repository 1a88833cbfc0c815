// The kernel for decode, where each key is used too few times to be worth a copy. A block takes several KV heads
// through each tile, so that it reads whole tokens, as they lie in memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/kernels/scores.hpp"
#include "cpu/kernels/strip_products.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// With more rows than this, filling the lanes of ManyRows pays for its copy.
inline constexpr int kFewRows = core::min(2 * kLanes, 16);

class FewRows {
 public:
  static constexpr int kPanelRows = kFewRows;
  // Each token needs the queries or the sums of them all, which should stay in L1.
  static constexpr int kBlockRows = 64;
  static constexpr int kHeldKeys = kStripKeys;
  static constexpr int kMemoryBoundRows = kFewRows / 2;

  void attend(const Block& block, core::KeyRange keys, RowStates<float> states) {
    const core::Problem& problem = *block.problem;
    block_ = &block;
    for (int head = 0; head < block.kv_heads; ++head) start_head(head, states);
    const core::KeyRange plain = plain_keys(block, rows_[0], rows_[block.rows - 1]);

    const Strips k(block, CacheKind::kKeys);
    const Strips v(block, CacheKind::kValues);
    for (KeyTiles tiles(block, keys); tiles.advance();) {
      const core::KeyRange tile = tiles.current().keys;
      score(k, tiles, queries_.data());
      if (problem.q_latent) score(v, tiles, latent_queries_.data());
      const bool offset = tile.size() % kLanes != 0 || overlap(plain, tile).size() != tile.size();
      for (int row = 0; row < row_count(); ++row) weigh(row, tile, offset, states);
      with_float_type(problem.v.dtype, [&](auto type) { sum_values<type()>(v, tiles); });
      for (int row = 0; row < row_count(); ++row) add_tile_sums(row, states);
    }
    for (int row = 0; row < row_count(); ++row) {
      states.sum(row) = across_lanes(totals_[row], [](Floats a, Floats b) { return a + b; })[0];
    }
  }

 private:
  int row_count() const { return block_->kv_heads * block_->rows; }
  int padded_dim_v() const { return core::round_up(block_->problem->shape.dim_v, kLanes); }

  // A row's scores lie strip by strip, not in the order of their keys.
  float* scores_of(int row, int strip = 0) { return &scores_[(row * kMaxTileKeys) + (strip * kStripKeys)]; }

  // Whether queries of this dim are kept in BF16, for PairedDots. Their factor is a power of two, so they lose nothing.
  bool is_paired(int dim) const {
    return kHasPairedDots && block_->problem->k.dtype == DType::kBFloat16 && dim % (2 * kLanes) == 0;
  }

  void keep_query(const FloatRow& query, int dim, int row, std::byte* queries) const {
    const DType type = is_paired(dim) ? DType::kBFloat16 : DType::kFloat32;
    const int padded = core::round_up(dim, kLanes);
    store_floats(query.data(), 1.0F, padded, queries + (int64_t{row} * padded * core::element_bytes(type)), type);
  }

  void start_head(int head, RowStates<float> states) {
    const core::Problem& problem = *block_->problem;
    const DotScale scale = dot_scale(*block_, block_->first_kv_head + head);
    scales_[head] = scale.product;
    alignas(kLineBytes) FloatRow query;
    for (int row = 0; row < block_->rows; ++row) {
      const int index = (head * block_->rows) + row;
      rows_[index] = row_info(*block_, block_->first_kv_head + head, row);
      load_query(*block_, rows_[index].place, scale.query, query.data());
      keep_query(query, problem.shape.dim, index, queries_.data());
      if (problem.q_latent) {
        load_latent_query(*block_, rows_[index].place, scale.query, query.data());
        keep_query(query, problem.shape.dim_v, index, latent_queries_.data());
      }
      std::memset(states.values(index), 0, padded_dim_v() * sizeof(float));
      states.reference(index) = kHidden;
      totals_[index] = Floats{};
    }
  }

  // Calls visit(rows, first row) for the rows up to `end`, in groups as large as can be.
  template <int Rows = kMostStripRows, class Visit>
  HEEDFUL_RULE static void for_row_groups(int row, int end, Visit visit) {
    for (; row + Rows <= end; row += Rows) visit(std::integral_constant<int, Rows>{}, row);
    if constexpr (Rows > 1) {
      if (row < end) for_row_groups<Rows - 1>(row, end, visit);
    }
  }

  // Calls visit(strip, rows, first row) for each strip of the tile, and each group of its head's rows.
  template <class Visit>
  HEEDFUL_RULE void for_strips(const Strips& strips, const KeyTiles& tiles, Visit visit) {
    const int rows = block_->rows;
    strips.each(tiles, stage_, [&](const Strip& strip) {
      for_row_groups(strip.head * rows, (strip.head + 1) * rows,
                     [&](auto count, int first) { visit(strip, count, first); });
    });
  }

  void score(const Strips& strips, const KeyTiles& tiles, const void* queries) {
#ifdef __AVX512BF16__
    if (is_paired(strips.cache().dim)) return score_by<PairedDots>(strips, tiles, queries);
#endif
    with_float_type(strips.cache().type, [&](auto type) { score_by<WidenedDots<type()>>(strips, tiles, queries); });
  }

  // The products with V, in MLA, add to those with K.
  template <class Dots>
  [[gnu::noinline, gnu::flatten]] void score_by(const Strips& strips, const KeyTiles& tiles, const void* queries) {
    const int64_t dim = core::round_up(strips.cache().dim, kLanes);
    const bool adds = strips.cache().kind == CacheKind::kValues;
    for_strips(strips, tiles, [&](const Strip& strip, auto rows, int first) {
      float* const scores = scores_of(first, strip.index);
      multiply_keys<Dots, rows()>(strip, static_cast<const typename Dots::Query*>(queries) + (first * dim), dim,
                                  scales_[strip.head], [&](int row, Quad dots) {
                                    float* const to = scores + (row * kMaxTileKeys);
                                    store(to, adds ? load<Quad>(to) + dots : dots);
                                  });
    });
  }

  [[gnu::noinline]] void offset_scores(int row, core::KeyRange keys) {
    score_offsets(*block_, rows_[row], keys, offsets_.data());
    const int strips = strip_count(keys);
    for (int first = 0; first < keys.size(); first += kLanes) {
      Floats offsets{};
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        const int strip = (first + lane) / kStripKeys;
        offsets[lane] = strip < strips ? offsets_[strip_key(strips, strip, lane % kStripKeys)] : kHidden;
      }
      add_offsets(scores_of(row) + first, offsets);
    }
  }

  // Turns a row's scores into weights, and notes the factor that its earlier sums now need.
  void weigh(int row, core::KeyRange keys, bool offset, RowStates<float> states) {
    float* scores = scores_of(row);
    const int count = keys.size();
    const float softcap = block_->problem->scoring.softcap;
    if (softcap != 0.0F) apply_softcap(softcap, scores, count);
    if (offset) offset_scores(row, keys);
    const Floats before = splat(states.reference(row));
    Floats largest = before;
    for (int key = 0; key < count; key += kLanes) largest = larger(load(scores + key), largest);
    largest = across_lanes(largest, [](Floats a, Floats b) { return larger(a, b); });
    const Floats shift = softmax_shift(largest);
    Floats total{};
    for (int key = 0; key < count; key += kLanes) {
      const Floats weights = exp_of_negative(load(scores + key) - shift);
      store(scores + key, weights);
      total += weights;
    }
    const Floats rescale = exp_of_negative(before - shift);
    states.reference(row) = largest[0];
    totals_[row] = (totals_[row] * rescale) + total;
    rescales_[row] = rescale[0];
  }

  template <DType Type>
  [[gnu::noinline, gnu::flatten]] void sum_values(const Strips& strips, const KeyTiles& tiles) {
    const int64_t dim = padded_dim_v();
    for_strips(strips, tiles, [&](const Strip& strip, auto rows, int first) {
      const float* const weights = scores_of(first, strip.index);
      multiply_values<Type, rows()>(
          strip, [&](int row, int key) { return weights[(row * kMaxTileKeys) + key]; }, &tile_sums_[first * dim], dim);
    });
  }

  // A tile is summed from zero and then added, so that rounding errors grow with the tiles and not with the keys.
  void add_tile_sums(int row, RowStates<float> states) {
    const int dim = padded_dim_v();
    const float rescale = rescales_[row];
    float* const sums = states.values(row);
    float* const tile_sums = &tile_sums_[row * dim];
    for (int channel = 0; channel < dim; channel += kLanes) {
      store(sums + channel, (load(sums + channel) * rescale) + load(tile_sums + channel));
      store(tile_sums + channel, Floats{});
    }
  }

  const Block* block_;
  std::array<float, kBlockRows> scales_;  // by head; the rest are by row
  std::array<RowInfo, kBlockRows> rows_;
  std::array<float, kBlockRows> rescales_;
  std::array<Floats, kBlockRows> totals_;  // of the weights, lane by lane
  alignas(kLineBytes) std::array<float, kMaxTileKeys + kLanes> offsets_;
  alignas(kLineBytes) std::array<float, kBlockRows * kMaxTileKeys> scores_;  // then the weights
  alignas(kLineBytes) std::array<float, kBlockRows * kMaxDim> tile_sums_;    // zero between tiles
  alignas(kLineBytes) std::array<std::byte, kBlockRows * sizeof(FloatRow)> queries_;
  alignas(kLineBytes) std::array<std::byte, kFewRows * sizeof(FloatRow)> latent_queries_;  // MLA has one KV head
  Stage stage_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
