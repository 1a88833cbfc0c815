// The softmax of the decode kernels. A vector of scores is a band of rows, each with a quad of lanes for four keys.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "cpu/kernels/key_tiles.hpp"
#include "cpu/kernels/scores.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

inline constexpr int kBandRows = kLanes / kQuad;

// A tile's scores, as [quad of keys][row].
struct BandScores {
  Quad* first;
  int quads;
  int64_t quad_stride;

  HEEDFUL_RULE float* at(int quad, int row) const {
    return reinterpret_cast<float*>(first + (quad * quad_stride) + row);
  }
};

// Applies the score terms and the masks. key_at(quad, lane) counts from the tile's first key, and may pass its last.
template <class KeyAt>
[[gnu::noinline]] void adjust_scores(const Block& block, std::span<const RowInfo> rows, core::KeyRange keys,
                                     core::KeyRange plain, const BandScores& scores, KeyAt key_at) {
  const auto row_count = static_cast<int>(rows.size());
  const float softcap = block.problem->scoring.softcap;
  for (int quad = 0; softcap != 0.0F && quad < scores.quads; ++quad) {
    apply_softcap(softcap, scores.at(quad, 0), row_count * kQuad);
  }
  if (overlap(plain, keys).size() == scores.quads * kQuad) return;
  alignas(kLineBytes) std::array<float, kMaxTileKeys + kLanes> offsets;
  for (int row = 0; row < row_count; ++row) {
    score_offsets(block, rows[row], keys, offsets.data());
    for (int key = keys.size(); key < scores.quads * kQuad; ++key) offsets[key] = kHidden;
    for (int quad = 0; quad < scores.quads; ++quad) {
      const auto offset = [&](int lane) { return offsets[key_at(quad, lane)]; };
      add_offsets(scores.at(quad, row), Quad{offset(0), offset(1), offset(2), offset(3)});
    }
  }
}

class BandSoftmax {
 public:
  struct Step {
    Floats shift;    // to subtract from the tile's scores
    Floats rescale;  // for the accumulators of earlier tiles
  };

  HEEDFUL_RULE void reset() {
    row_max_ = splat(kHidden);
    row_sum_ = Floats{};
  }

  HEEDFUL_RULE Floats largest() const { return row_max_; }

  // `largest` is the maximum, lane by lane, of largest() and a tile's scores.
  HEEDFUL_RULE Step raise_to(Floats largest) {
    largest = across_lanes<kQuad / 2>(largest, [](Floats a, Floats b) { return larger(a, b); });
    const Floats shift = softmax_shift(largest);
    const Floats rescale = exp_of_negative(row_max_ - shift);
    row_max_ = largest;
    row_sum_ *= rescale;
    return {shift, rescale};
  }

  HEEDFUL_RULE void add(Floats probs) { row_sum_ += probs; }

  HEEDFUL_RULE void write(int band_row, RowStates<float> states, int row) const {
    const int lane = band_row * kQuad;
    states.row_max(row) = row_max_[lane];
    states.row_sum(row) = across_lanes<kQuad / 2>(row_sum_, [](Floats a, Floats b) { return a + b; })[lane];
  }

 private:
  Floats row_max_;  // in all of a row's lanes
  Floats row_sum_;  // lane by lane
};

}  // namespace heedful::cpu::HEEDFUL_ISA
