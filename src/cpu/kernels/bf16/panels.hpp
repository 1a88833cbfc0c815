// The queries and P of ManyRows in BF16, as [pair of channels or keys][row of a panel]. As on a GPU, P is
// rounded to BF16.
#pragma once

#include <array>
#include <cstdint>

#include "core/score_options.hpp"
#include "core/softmax_state.hpp"
#include "cpu/kernels/bf16/operands.hpp"
#include "cpu/kernels/scores.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

template <int PanelRows>
class Bf16Panels {
 public:
  static constexpr int kPanelRows = PanelRows;
  static constexpr int kMinRows = 1;
  // Keys and channels are written in multiples of this.
  static constexpr int kOverrun = kChunk;

  void start(const Block& block, float scale) {
    problem_ = block.problem;
    key_chunks_ = core::ceil_div(problem_->shape.dim, kChunk);
    chunks_ = key_chunks_ + (problem_->q_latent ? core::ceil_div(problem_->shape.dim_v, kChunk) : 0);
    // A product is not scaled, so where it can the softmax applies the scale inside its exponential.
    const bool late = !core::changes_scores(*problem_) && core::can_be_softmax_scale(scale);
    scale_ = late ? 1.0F : scale;
    softmax_scale_ = late ? scale : 1.0F;
  }

  // What a stored score must still be multiplied by.
  float softmax_scale() const { return softmax_scale_; }

  // For a vector of rows from `first` on.
  void set_queries(Term term, int first, const float* by_row) {
    if (term == Term::kKeys) {
      pack_queries<kPanelRows>(by_row, problem_->shape.dim, queries_of(first));
    } else {
      pack_queries<kPanelRows>(by_row, problem_->shape.dim_v,
                               queries_of(first) + (key_chunks_ * kChunkPairs<kPanelRows>));
    }
  }

  // Returns each row's sum of P before it is rounded, which keeps the LSE exact.
  template <int Vectors>
  HEEDFUL_RULE PerRow<Vectors> set_probs(const Step& step, PerRow<Vectors> shift, Prefetchers& next) {
    const int count = step.keys.size();
    const float* scores = step.scores;
    for (int vector = 0; vector < Vectors; ++vector) {
      store(step.scores + (count * kPanelRows) + (vector * kLanes), splat(kHidden));  // a partner for an odd key
    }
    const float factor = softmax_scale_ * core::kLog2E;
    PerRow<Vectors> total{};
    Pairs* to = probs_.data();
    for (int key = 0; key < count; key += 2, scores += 2 * kPanelRows, to += kPanelRows) {
      if (key % 8 == 0) next.fetch();
      for (int vector = 0; vector < Vectors; ++vector) {
        const Floats first = power_of_two((load(scores + (vector * kLanes)) - shift[vector]) * factor);
        const Floats second = power_of_two((load(scores + kPanelRows + (vector * kLanes)) - shift[vector]) * factor);
        total[vector] += first + second;
        store(to + (vector * kLanes), pair_up(bits_as<Words>(first) + kHalfStep, bits_as<Words>(second) + kHalfStep));
      }
    }
    for (; (to - probs_.data()) % kChunkPairs<kPanelRows> != 0; to += kLanes) store(to, Words{});
    return total;
  }

 protected:
  // Half the distance between BF16 numbers: added before the lower bits are dropped, it rounds to nearest.
  static constexpr uint32_t kHalfStep = 0x8000;

  template <int Vectors>
  HEEDFUL_RULE void scale_scores(const Step& step) const {
    if (scale_ == 1.0F) return;
    PerRow<Vectors> scales;
    scales.fill(splat(scale_));
    scale_rows<Vectors>(step.scores, step.keys.size(), scales);
  }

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
  float softmax_scale_;
  alignas(kLineBytes) std::array<Pairs, kMaxBlockRows * kMaxDim> queries_;
  alignas(kLineBytes) std::array<Pairs, kMaxTileKeys / 2 * kPanelRows> probs_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
