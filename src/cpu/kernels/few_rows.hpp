// The kernel for decode, where each key is used too few times to be worth a copy. Channels lie along the vector lanes,
// and K and V are widened in registers on their way from the cache. A block takes several KV heads through each tile,
// so that it reads whole tokens, as they lie in memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/kernels/key_tiles.hpp"
#include "cpu/kernels/scores.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// With more rows than this, filling the lanes of ManyRows pays for its copy.
inline constexpr int kFewRows = core::min(2 * kLanes, 16);

class FewRows {
 public:
  static constexpr int kPanelRows = kFewRows;
  static constexpr int kTileKeys = 32;
  static constexpr int kMemoryBoundRows = kFewRows / 2;

  void attend(const Block& block, core::KeyRange keys, RowStates<float> states) {
    const core::Problem& problem = *block.problem;
    block_ = &block;
    dim_ = core::round_up(problem.shape.dim, kLanes);
    dim_v_ = core::round_up(problem.shape.dim_v, kLanes);
    for (int head = 0; head < block.kv_heads; ++head) start_head(head, states);
    const core::KeyRange plain = plain_keys(block, rows_[0], rows_[block.rows - 1]);

    for (KeyTiles tiles(block, keys, kTileKeys); tiles.advance();) {
      const KeyTile& tile = tiles.current();
      const int count = tile.keys.size();
      const bool offset = count % kLanes != 0 || overlap(plain, tile.keys).size() != count;
      // MLA's scores need V at once, so it is fetched a tile ahead.
      Prefetcher values = prefetch_values(block, problem.q_latent ? tiles.next() : tile);
      Prefetcher next_keys = prefetch_keys(block, tiles.next());
      for (int head = 0; head < block.kv_heads; ++head) {
        score_head({stage_.keys(block, tile, head), queries_.data(), dim_, false}, head, count, values);
      }
      if (problem.q_latent) {
        score_head({stage_.values(block, tile, 0), latent_queries_.data(), dim_v_, true}, 0, count, values);
      }
      for (int row = 0; row < block.kv_heads * block.rows; ++row) weigh(row, tile.keys, offset, states);
      for (int head = 0; head < block.kv_heads; ++head) {
        const HeadRows v = stage_.values(block, tile, head);
        for_row_groups(problem.v.dtype, head, [&](auto type, auto rows, int first) {
          accumulate<type(), rows()>(v, count, first, 0, states, next_keys);
        });
      }
    }
    for (int row = 0; row < block.kv_heads * block.rows; ++row) {
      states.sum(row) = across_lanes(totals_[row], [](Floats a, Floats b) { return a + b; })[0];
    }
  }

 private:
  static constexpr int64_t kScoreStride = kTileKeys;
  // Sums held in registers: enough to hide the latency of an FMA, and a multiple of kLanes for sum_each.
  static constexpr int kSums = core::max(kLanes, 8);

  // A term of the scores: the dot products of each row's query with a tile's rows.
  struct Term {
    HeadRows cached;
    const float* queries;
    int dim;
    bool adds;  // to an earlier term
  };

  void start_head(int head, RowStates<float> states) {
    const DotScale scale = dot_scale(*block_, block_->first_kv_head + head);
    scales_[head] = scale.product;
    for (int row = 0; row < block_->rows; ++row) {
      const int index = (head * block_->rows) + row;
      rows_[index] = row_info(*block_, block_->first_kv_head + head, row);
      load_query(*block_, rows_[index].place, scale.query, &queries_[index * dim_]);
      if (block_->problem->q_latent) {
        load_latent_query(*block_, rows_[index].place, scale.query, &latent_queries_[index * dim_v_]);
      }
      std::memset(states.values(index), 0, dim_v_ * sizeof(float));
      states.reference(index) = kHidden;
      totals_[index] = Floats{};
    }
  }

  // Calls visit(type, rows, first row) for a head's rows in groups of 4, 2 and 1, which share each widened vector.
  template <class Visit>
  HEEDFUL_RULE void for_row_groups(DType type, int head, Visit visit) const {
    with_float_type(type, [&](auto tag) {
      int row = head * block_->rows;
      const int end = row + block_->rows;
      for (; row + 4 <= end; row += 4) visit(tag, std::integral_constant<int, 4>{}, row);
      for (; row + 2 <= end; row += 2) visit(tag, std::integral_constant<int, 2>{}, row);
      if (row < end) visit(tag, std::integral_constant<int, 1>{}, row);
    });
  }

  void score_head(const Term& term, int head, int count, Prefetcher& prefetcher) {
    for_row_groups(block_->problem->k.dtype, head, [&](auto type, auto rows, int first) {
      score<type(), rows()>(term, count, first, scales_[head], prefetcher);
    });
  }

  template <DType Type, int Rows>
  [[gnu::noinline]] void score(Term term, int count, int first_row, float scale, Prefetcher& prefetcher) {
    constexpr int kKeys = kSums / Rows;
    constexpr int64_t kBytes = core::element_bytes(Type);
    const int64_t dim = term.dim;
    const float* queries = term.queries + (first_row * dim);
    const int fetches = static_cast<int>(core::ceil_div<int64_t>(kKeys * dim * kBytes, Prefetcher::kFetchBytes));
    Prefetcher next = prefetcher;
    for (int key = 0; key < count; key += kKeys) {
      for (int fetch = 0; fetch < fetches; ++fetch) next.fetch();
      std::array<Floats, kSums> sums{};
      std::array<const std::byte*, kKeys> from;
#pragma GCC unroll 16
      for (int i = 0; i < kKeys; ++i) from[i] = term.cached[key + i];
      for (int64_t channel = 0; channel < dim; channel += kLanes) {
        std::array<Floats, Rows> query;
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) query[row] = load_once(queries + (row * dim) + channel);
#pragma GCC unroll 16
        for (int i = 0; i < kKeys; ++i) {
          const Floats x = load_as_floats<Type>(from[i] + (channel * kBytes));
#pragma GCC unroll 4
          for (int row = 0; row < Rows; ++row) sums[(row * kKeys) + i] += x * query[row];
        }
      }
      std::array<float, kSums> dots;
#pragma GCC unroll 2
      for (int sum = 0; sum < kSums; sum += kLanes) store(&dots[sum], sum_each(&sums[sum]) * scale);
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        float* scores = &scores_[((first_row + row) * kScoreStride) + key];
        if (term.adds) {
          for (int i = 0; i < kKeys; ++i) scores[i] += dots[(row * kKeys) + i];
        } else {
          std::memcpy(scores, &dots[row * kKeys], kKeys * sizeof(float));
        }
      }
    }
    prefetcher = next;
  }

  // Turns a row's scores into weights, and notes the factor that its earlier sums now need.
  void weigh(int row, core::KeyRange keys, bool offset, RowStates<float> states) {
    float* scores = &scores_[row * kScoreStride];
    const int count = keys.size();
    const float softcap = block_->problem->scoring.softcap;
    if (softcap != 0.0F) apply_softcap(softcap, scores, count);
    if (offset) {
      score_offsets(*block_, rows_[row], keys, offsets_.data());
      for (int key = 0; key < count; key += kLanes) add_offsets(scores + key, load(&offsets_[key]));
    }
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

  // Takes `Vectors` vectors of channels at a time from `channel` on, and leaves the rest to a narrower instance.
  template <DType Type, int Rows, int Vectors = core::min(kSums / Rows, 8)>
  [[gnu::noinline]] void accumulate(HeadRows v, int count, int first_row, int channel, RowStates<float> states,
                                    Prefetcher& prefetcher) {
    constexpr int64_t kBytes = core::element_bytes(Type);
    constexpr int kKeysPerFetch = core::max<int>(Prefetcher::kFetchBytes / (Vectors * kLanes * kBytes), 1);
    constexpr int kFetches = core::max<int>(Vectors * kLanes * kBytes / Prefetcher::kFetchBytes, 1);
    const float* weights = &scores_[first_row * kScoreStride];
    Prefetcher next = prefetcher;
    for (; channel + (Vectors * kLanes) <= dim_v_; channel += Vectors * kLanes) {
      std::array<std::array<Floats, Vectors>, Rows> sums{};
      const HeadRows columns{v.rows, v.offset + (channel * kBytes)};
      for (int key = 0; key < count; ++key) {
        if (key % kKeysPerFetch == 0)
          for (int fetch = 0; fetch < kFetches; ++fetch) next.fetch();
        const std::byte* from = columns[key];
        std::array<Floats, Rows> weight;
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) weight[row] = splat(weights[(row * kScoreStride) + key]);
#pragma GCC unroll 8
        for (int vector = 0; vector < Vectors; ++vector) {
          const Floats x = load_as_floats<Type>(from + (vector * kLanes * kBytes));
#pragma GCC unroll 4
          for (int row = 0; row < Rows; ++row) sums[row][vector] += x * weight[row];
        }
      }
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        float* to = states.values(first_row + row) + channel;
        const float rescale = rescales_[first_row + row];
#pragma GCC unroll 8
        for (int vector = 0; vector < Vectors; ++vector) {
          store(to + (vector * kLanes), (load(to + (vector * kLanes)) * rescale) + sums[row][vector]);
        }
      }
    }
    prefetcher = next;
    if constexpr (Vectors > 1) {
      if (channel < dim_v_) accumulate<Type, Rows, Vectors / 2>(v, count, first_row, channel, states, prefetcher);
    }
  }

  const Block* block_;
  int dim_;  // both padded
  int dim_v_;
  std::array<float, kMaxBlockRows> scales_;  // by head; the rest are by row
  std::array<RowInfo, kMaxBlockRows> rows_;
  std::array<float, kMaxBlockRows> rescales_;
  std::array<Floats, kMaxBlockRows> totals_;  // of the weights, lane by lane
  alignas(kLineBytes) std::array<float, kTileKeys + kLanes> offsets_;
  alignas(kLineBytes) std::array<float, kMaxBlockRows * kScoreStride> scores_;  // then the weights
  alignas(kLineBytes) std::array<float, kMaxBlockRows * kMaxDim> queries_;
  alignas(kLineBytes) std::array<float, kFewRows * kMaxDim> latent_queries_;  // MLA has one KV head
  Stage stage_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
