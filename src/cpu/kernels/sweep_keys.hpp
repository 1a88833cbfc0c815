// The scores of FewRows, a sweep at a time.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "cpu/kernels/bands.hpp"
#include "cpu/kernels/sweep_rows.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

template <class Reader, int Rows, int Depth>
class KeyProduct {
 public:
  [[gnu::noinline, gnu::flatten]] static void multiply(const Sweep& sweep, const Operands& operands) {
    const int64_t bytes = operands.row_vectors * Reader::kVectorBytes;
    const int64_t head_vectors = operands.row_vectors * Rows;
    const int heads = Depth == 1 ? sweep.heads : 1;
    const Floats* queries = operands.vectors_of(sweep);
    const Quad* scales = operands.scales + sweep.first_row;
    Quad* scores = operands.scores_of(sweep);
#pragma GCC unroll 1
    for (int head = 0; head < heads; ++head, queries += head_vectors, scales += Rows, scores += Rows) {
      // Adding up the lanes is one long chain, so all strips leave that to the end.
      Dots dots;
      find_dots(sweep, head * bytes, bytes, queries, dots);
#pragma GCC unroll 2
      for (int strip = 0; strip < Depth; ++strip) {
        write_scores(dots, strip, scales, operands.adds, scores + (strip * operands.strip_quads));
      }
    }
  }

 private:
  // It takes this many keys at a time, so that their accumulators take at most half of the registers.
  static constexpr int kKeys = Rows * kStripKeys <= kVectorRegisters / 2 ? kStripKeys : kStripKeys / 2;
  // For each row, the lanes' sums of two keys to a vector.
  using Dots = std::array<std::array<Floats, Depth * kStripKeys / 2>, Rows>;

  // For one KV head, and the keys from `First` on.
  template <int First = 0>
  HEEDFUL_RULE static void find_dots(const Sweep& sweep, int64_t offset, int64_t bytes, const Floats* queries,
                                     Dots& dots) {
    std::array<std::array<Floats, kKeys>, Rows> acc{};
    const Floats* next = queries;
    const SweepRows<Reader, First, kKeys> rows(sweep);
    rows.template along<step_vectors(Rows, Reader::kVectorBytes)>(offset, bytes, [&]<int Count>(auto read) {
      std::array<std::array<Floats, Count>, kKeys> keys;
#pragma GCC unroll 4
      for (int key = 0; key < kKeys; ++key) keys[key] = read(key);
#pragma GCC unroll 8
      for (int index = 0; index < Count * Rows; ++index) {
        const Floats query = load_once(next++);
#pragma GCC unroll 4
        for (int key = 0; key < kKeys; ++key) {
          Floats& sum = acc[index % Rows][key];
          sum = Reader::add(sum, keys[key][index / Rows], query);
        }
      }
    });
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 2
      for (int key = 0; key < kKeys; key += 2) {
        dots[row][(First + key) / 2] = fold<2>(acc[row][key], acc[row][key + 1], LaneSequence{});
      }
    }
    if constexpr (First + kKeys < Depth * kStripKeys) find_dots<First + kKeys>(sweep, offset, bytes, queries, dots);
  }

  HEEDFUL_RULE static void write_scores(const Dots& dots, int strip, const Quad* scales, bool adds, Quad* scores) {
    constexpr int kTogether = core::min(Rows, kBandRows);
#pragma GCC unroll 4
    for (int first = 0; first < Rows; first += kTogether) {
      std::array<Floats, kTogether> rows;
#pragma GCC unroll 4
      for (int row = 0; row < kTogether; ++row) {
        const auto& pairs = dots[core::min(first + row, Rows - 1)];
        rows[row] = add_neighbours<1, kQuad>(pairs[2 * strip], pairs[(2 * strip) + 1], LaneSequence{});
      }
      Floats band = sum_across_quads<kTogether>(rows.data()) * Reader::kLoadScale * load(scales + first);
      if (adds) band += load(scores + first);
      std::memcpy(scores + first, &band, core::min(kTogether, Rows - first) * sizeof(Quad));
    }
  }
};

}  // namespace heedful::cpu::HEEDFUL_ISA
