// The products of ManyRows with BF16 operands and FP32 accumulators, over packed copies of K and V.
#pragma once

#include "cpu/kernels/bf16/panels.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// Engine::multiply<Vectors, Adds>(left, right, chunks, to, prefetchers) writes a product to a square of a panel's
// accumulators, or adds it: kSquare rows of `left` by `Vectors` vectors of `right`.
template <class Engine>
class Bf16Products : public Bf16Panels<kSquare> {
 public:
  static constexpr int kTileKeys = kMaxTileKeys;
  static constexpr int kMemoryBoundRows = Engine::kMemoryBoundRows;

  void set_keys(HeadRows rows, int count, Prefetchers& next) {
    keys_.pack(rows, read_type(*problem_), count, problem_->shape.dim, 0, next);
  }

  void set_values(HeadRows rows, int count, Prefetchers& next) {
    values_.pack(rows, read_type(*problem_), count, problem_->shape.dim_v, next);
    if (problem_->q_latent) keys_.pack(rows, read_type(*problem_), count, problem_->shape.dim_v, key_chunks_, next);
  }

  template <int Vectors>
  [[gnu::noinline]] void score(const Step& step, Prefetchers& next) {
    const Pairs* queries = queries_of(step.first_row);
    for (int key = 0; key < step.keys.size(); key += kSquare) {
      Engine::template multiply<Vectors, false>(keys_.from(step.tile_offset + key), queries, chunks_,
                                                step.scores + (key * kPanelRows), next);
    }
    scale_scores<Vectors>(step);
  }

  template <int Vectors>
  [[gnu::noinline]] void accumulate(const Step& step, const PerRow<Vectors>& rescale, Prefetchers& next) {
    const int dim_v = problem_->shape.dim_v;
    const int chunks = core::ceil_div(step.keys.size(), kChunk);
    scale_rows<Vectors>(step.acc, dim_v, rescale);
    for (int channel = 0; channel < dim_v; channel += kSquare) {
      float* acc = step.acc + (channel * kPanelRows);
      Engine::template multiply<Vectors, true>(values_.from(channel, step.tile_offset), probs_.data(), chunks, acc,
                                               next);
    }
  }

 private:
  PackedKeys keys_;
  PackedValues values_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
