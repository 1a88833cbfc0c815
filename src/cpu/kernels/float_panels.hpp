// The queries and P of ManyRows, for products that take them in FP32.
#pragma once

#include <array>

#include "cpu/kernels/exponential.hpp"
#include "cpu/kernels/panel.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

template <int PanelRows>
class FloatPanels {
 public:
  static constexpr int kPanelRows = PanelRows;

  void start(const Block& block, float scale) {
    problem_ = block.problem;
    dim_ = core::round_up(problem_->shape.dim, kLanes);
    latent_dim_ = problem_->q_latent ? core::round_up(problem_->shape.dim_v, kLanes) : 0;
    scale_ = scale;
  }

  // What a stored score must still be multiplied by.
  static float softmax_scale() { return 1.0F; }

  // For a vector of rows from `first` on.
  void set_queries(Term term, int first, const float* by_row) {
    const int dim = term == Term::kKeys ? dim_ : latent_dim_;
    float* to = (term == Term::kKeys ? queries_ : latent_queries_).data() + panel_offset<kPanelRows>(first, dim);
    for (int channel = 0; channel < dim; channel += kLanes) {
      const auto columns = load_transposed(by_row + channel, kByRowStride);
      for (int lane = 0; lane < kLanes; ++lane) store(to + ((channel + lane) * kPanelRows), columns[lane]);
    }
  }

  // P takes the place of the scores. Returns each row's sum of P.
  template <int Vectors>
  HEEDFUL_RULE static PerRow<Vectors> set_probs(const Step& step, PerRow<Vectors> shift, Prefetchers& /*next*/) {
    const float* const end = step.scores + (step.keys.size() * kPanelRows);
    PerRow<Vectors> total{};
    for (float* scores = step.scores; scores != end; scores += kPanelRows) {
      for (int vector = 0; vector < Vectors; ++vector) {
        const Floats probs = exp_of_negative(load(scores + (vector * kLanes)) - shift[vector]);
        store(scores + (vector * kLanes), probs);
        total[vector] += probs;
      }
    }
    return total;
  }

 protected:
  const core::Problem* problem_;
  int dim_;         // both padded
  int latent_dim_;  // 0 but in MLA
  float scale_;
  alignas(kLineBytes) std::array<float, kMaxBlockRows * kMaxDim> queries_;
  alignas(kLineBytes) std::array<float, kMaxBlockRows * kMaxDim> latent_queries_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
