// The PV product of FewRows, a sweep at a time. The accumulators are left divided by the reader's kLoadScale.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/kernels/sweep_rows.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

template <class Reader, int Rows, int Depth>
class ValueProduct {
 public:
  [[gnu::noinline, gnu::flatten]] static void multiply(const Sweep& sweep, const Operands& operands) {
    if constexpr (kHoldsProbs && Depth > 1) {
      Sweep single = sweep;
      for (; single.index < sweep.index + Depth; ++single.index, ++single.strip.rows) {
        ValueProduct<Reader, Rows, 1>::multiply(single, operands);
      }
    } else {
      const SweepRows<Reader, 0, kKeys> values(sweep);
      const int64_t bytes = operands.row_vectors * Reader::kVectorBytes;
      const int heads = Depth == 1 ? sweep.heads : 1;
      Floats* acc = operands.vectors_of(sweep);
#pragma GCC unroll 1
      for (int head = 0; head < heads; ++head) {
        const Probs probs(operands.scores_of(sweep) + (head * Rows), operands.strip_quads);
        values.template along<kStep>(head * bytes, bytes, [&]<int Count>(auto read) {
          add<Count>(read, probs, acc);
          acc += Count * Rows;
        });
      }
    }
  }

 private:
  static constexpr int kKeys = Depth * kStripKeys;
  static constexpr int kStep = step_vectors(Rows, Reader::kVectorBytes);
  // Where two vectors share each broadcast, two strips at once gain more than holding the P of one.
  static constexpr bool kHoldsProbs = can_hold_probs(Rows) && (Depth == 1 || kStep == 1);

  class Probs {
   public:
    HEEDFUL_RULE Probs(const Quad* quads, int64_t strip_quads) {
      for (int strip = 0; strip < Depth; ++strip) strips_[strip] = opaque(quads + (strip * strip_quads));
#pragma GCC unroll 16
      for (int index = 0; index < kHeld; ++index) held_[index] = broadcast(index / kKeys, index % kKeys);
    }

    HEEDFUL_RULE Floats at(int row, int key) const {
      return kHoldsProbs ? held_[(row * kKeys) + key] : broadcast(row, key);
    }

   private:
    static constexpr int kHeld = kHoldsProbs ? Rows * kKeys : 0;

    HEEDFUL_RULE Floats broadcast(int row, int key) const {
      return splat(reinterpret_cast<const float*>(strips_[key / kStripKeys] + row)[key % kStripKeys]);
    }

    std::array<const Quad*, Depth> strips_;
    std::array<Floats, kHeld> held_;
  };

  // Adds to `Count` vectors of each row's accumulator.
  template <int Count, class Read>
  HEEDFUL_RULE static void add(Read read, const Probs& probs, Floats* to) {
    std::array<Floats, Count * Rows> acc;
#pragma GCC unroll 8
    for (int index = 0; index < Count * Rows; ++index) acc[index] = load(to + index);
#pragma GCC unroll 8
    for (int key = 0; key < kKeys; ++key) {
      const std::array<Floats, Count> values = read(key);
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        const Floats prob = probs.at(row, key);
#pragma GCC unroll 2
        for (int vector = 0; vector < Count; ++vector) acc[(vector * Rows) + row] += values[vector] * prob;
      }
    }
#pragma GCC unroll 8
    for (int index = 0; index < Count * Rows; ++index) store(to + index, acc[index]);
  }
};

}  // namespace heedful::cpu::HEEDFUL_ISA
