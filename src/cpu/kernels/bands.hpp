// The softmax of the decode kernels. A vector of scores is a band of rows, each with a quad of lanes for four keys.
#pragma once

#include "cpu/kernels/scores.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

inline constexpr int kBandRows = kLanes / kQuad;

class BandSoftmax {
 public:
  struct Step {
    Floats shift;    // to subtract from the tile's scores
    Floats rescale;  // for the sums of earlier tiles
  };

  HEEDFUL_RULE void reset() {
    largest_ = splat(kHidden);
    total_ = Floats{};
  }

  HEEDFUL_RULE Floats largest() const { return largest_; }

  // `largest` is the maximum, lane by lane, of largest() and a tile's scores.
  HEEDFUL_RULE Step raise_to(Floats largest) {
    largest = across_lanes<kQuad / 2>(largest, [](Floats a, Floats b) { return larger(a, b); });
    const Floats shift = softmax_shift(largest);
    const Floats rescale = exp_of_negative(largest_ - shift);
    largest_ = largest;
    total_ *= rescale;
    return {shift, rescale};
  }

  HEEDFUL_RULE void add(Floats weights) { total_ += weights; }

  HEEDFUL_RULE void write(int band_row, RowStates<float> states, int row) const {
    const int lane = band_row * kQuad;
    states.reference(row) = largest_[lane];
    states.sum(row) = across_lanes<kQuad / 2>(total_, [](Floats a, Floats b) { return a + b; })[lane];
  }

 private:
  Floats largest_;  // in all of a row's lanes
  Floats total_;    // of the weights, lane by lane
};

}  // namespace heedful::cpu::HEEDFUL_ISA
