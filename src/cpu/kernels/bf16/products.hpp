// The products of ManyRows with BF16 operands and FP32 sums. As on a GPU, the weights are rounded to BF16.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/softmax_state.hpp"
#include "cpu/kernels/bf16/operands.hpp"
#include "cpu/kernels/scores.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// Engine::multiply<Vectors, Adds>(left, right, chunks, to, prefetchers) writes a product to a square of a panel's sums,
// or adds it: kSquare rows of `left` by `Vectors` vectors of `right`.
template <class Engine>
class Bf16Products {
 public:
  static constexpr int kPanelRows = kSquare;
  static constexpr int kLeastRows = 1;
  static constexpr int kTileKeys = kMaxTileKeys;
  static constexpr int kMemoryBoundRows = Engine::kMemoryBoundRows;
  // Keys and channels are written in multiples of this.
  static constexpr int kOverrun = kSquare;

  void start(const Block& block, float scale) {
    problem_ = block.problem;
    key_chunks_ = core::ceil_div(problem_->shape.dim, kChunk);
    chunks_ = key_chunks_ + (problem_->q_latent ? core::ceil_div(problem_->shape.dim_v, kChunk) : 0);
    // A product is not scaled, so where it can the softmax takes the scale in its stride.
    const bool late = !core::changes_scores(problem_->scoring) && core::can_be_softmax_unit(scale);
    scale_ = late ? 1.0F : scale;
    unit_ = late ? scale : 1.0F;
  }

  // What a stored score must still be multiplied by.
  float unit() const { return unit_; }

  // For a vector of rows from `first` on.
  void set_queries(Term term, int first, const float* by_row) {
    if (term == Term::kKeys) {
      pack_queries(by_row, problem_->shape.dim, queries_of(first));
    } else {
      pack_queries(by_row, problem_->shape.dim_v, queries_of(first) + (key_chunks_ * kChunkPairs));
    }
  }

  void set_keys(HeadRows rows, int count, Prefetchers& next) {
    keys_.pack(rows, problem_->k.dtype, count, problem_->shape.dim, 0, next);
  }

  void set_values(HeadRows rows, int count, Prefetchers& next) {
    values_.pack(rows, problem_->v.dtype, count, problem_->shape.dim_v, next);
    if (problem_->q_latent) keys_.pack(rows, problem_->v.dtype, count, problem_->shape.dim_v, key_chunks_, next);
  }

  template <int Vectors>
  [[gnu::noinline]] void score(const Step& step, Prefetchers& next) {
    const Pairs* queries = queries_of(step.first_row);
    for (int key = 0; key < step.keys.size(); key += kSquare) {
      Engine::template multiply<Vectors, false>(keys_.from(step.tile_offset + key), queries, chunks_,
                                                step.scores + (key * kPanelRows), next);
    }
    if (scale_ != 1.0F) {
      PerRow<Vectors> scales;
      scales.fill(splat(scale_));
      scale_rows<Vectors>(step.scores, step.keys.size(), scales);
    }
  }

  // Returns the totals of the weights before they are rounded, which keeps the LSE exact.
  template <int Vectors>
  HEEDFUL_RULE PerRow<Vectors> set_weights(const Step& step, PerRow<Vectors> shift, Prefetchers& next) {
    const int count = step.keys.size();
    const float* scores = step.scores;
    for (int vector = 0; vector < Vectors; ++vector) {
      store(step.scores + (count * kPanelRows) + (vector * kLanes), splat(kHidden));  // a partner for an odd key
    }
    const float factor = unit_ * core::kLog2E;
    PerRow<Vectors> total{};
    Pairs* to = weights_.data();
    for (int key = 0; key < count; key += 2, scores += 2 * kPanelRows, to += kPanelRows) {
      if (key % 8 == 0) next.fetch();
      for (int vector = 0; vector < Vectors; ++vector) {
        const Floats first = power_of_two((load(scores + (vector * kLanes)) - shift[vector]) * factor);
        const Floats second = power_of_two((load(scores + kPanelRows + (vector * kLanes)) - shift[vector]) * factor);
        total[vector] += first + second;
        store(to + (vector * kLanes), pair_up(bits_as<Words>(first) + kHalfStep, bits_as<Words>(second) + kHalfStep));
      }
    }
    for (; (to - weights_.data()) % kChunkPairs != 0; to += kLanes) store(to, Words{});
    return total;
  }

  template <int Vectors>
  [[gnu::noinline]] void accumulate(const Step& step, const PerRow<Vectors>& rescale, Prefetchers& next) {
    const int dim_v = problem_->shape.dim_v;
    const int chunks = core::ceil_div(step.keys.size(), kChunk);
    scale_rows<Vectors>(step.sums, dim_v, rescale);
    for (int channel = 0; channel < dim_v; channel += kSquare) {
      float* sums = step.sums + (channel * kPanelRows);
      Engine::template multiply<Vectors, true>(values_.from(channel, step.tile_offset), weights_.data(), chunks, sums,
                                               next);
    }
  }

 private:
  // Half the distance between BF16 numbers: added before the lower bits are dropped, it rounds to nearest.
  static constexpr uint32_t kHalfStep = 0x8000;

  template <int Vectors>
  HEEDFUL_RULE static void scale_rows(float* panel, int count, PerRow<Vectors> factors) {
    for (const float* end = panel + (count * kPanelRows); panel != end; panel += kPanelRows) {
      for (int vector = 0; vector < Vectors; ++vector) {
        store(panel + (vector * kLanes), load(panel + (vector * kLanes)) * factors[vector]);
      }
    }
  }

  Pairs* queries_of(int row) { return &queries_[panel_offset<kPanelRows>(row, chunks_ * kChunk / 2)]; }

  const core::Problem* problem_;
  int key_chunks_;
  int chunks_;  // with MLA's latents
  float scale_;
  float unit_;
  alignas(kLineBytes) std::array<Pairs, kMaxBlockRows * kMaxDim> queries_;
  alignas(kLineBytes) std::array<Pairs, kMaxTileKeys / 2 * kPanelRows> weights_;
  PackedKeys keys_;
  PackedValues values_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
