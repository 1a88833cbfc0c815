// The two products of BandedRows, over a BF16 cache. A band is four query rows, each of which has a quad of a vector's
// lanes. So K is only broadcast from where it lies, and a dot product ends with a sum over four lanes, not sixteen.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels/bands.hpp"
#include "cpu/kernels/bf16/instructions.hpp"
#include "cpu/kernels/prefetcher.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

inline constexpr int kLineQuads = kLineBytes / sizeof(Quad);

// The dot products of four keys with a KV head's rows.
template <int Bands>
class BandDots {
 public:
  // `queries` is [line][quad of the line][band]. It prefetches as much as it reads.
  HEEDFUL_RULE void add(HeadRows cache, int first_key, int lines, const Floats* queries, Prefetcher& next) {
    std::array<const std::byte*, kQuad> keys;
#pragma GCC unroll 4
    for (int key = 0; key < kQuad; ++key) keys[key] = cache[first_key + key];
#pragma GCC unroll 1
    for (int64_t line = 0; line < lines; ++line, queries += kLineQuads * Bands) {
      next.fetch();
      add_line(keys, line * kLineBytes, queries);
    }
  }

  // A vector for each band, as [row][key].
  HEEDFUL_RULE void write(float scale, Floats* scores) const {
#pragma GCC unroll 4
    for (int band = 0; band < Bands; ++band) scores[band] = sum_within_quads(acc_[band]) * scale;
  }

 private:
  HEEDFUL_RULE void add_line(const std::array<const std::byte*, kQuad>& keys, int64_t offset, const Floats* queries) {
#pragma GCC unroll 4
    for (int quad = 0; quad < kLineQuads; ++quad) {
#pragma GCC unroll 4
      for (int key = 0; key < kQuad; ++key) {
        const Floats channels = broadcast_quad(keys[key] + offset + (quad * sizeof(Quad)));
#pragma GCC unroll 4
        for (int band = 0; band < Bands; ++band) {
          acc_[band][key] = add_pairs(acc_[band][key], channels, queries[(quad * Bands) + band]);
        }
      }
    }
  }

  std::array<std::array<Floats, kQuad>, Bands> acc_{};
};

inline constexpr int kQuadPairs = kQuad / 2;

// Writes four keys' values in pairs. `to` is [line][pair of keys], with `line_pairs` from one line to the next.
HEEDFUL_RULE void interleave_values(HeadRows cache, int first_key, int lines, Interleaved* to, int line_pairs) {
  std::array<const std::byte*, kQuad> keys;
#pragma GCC unroll 4
  for (int key = 0; key < kQuad; ++key) keys[key] = cache[first_key + key];
#pragma GCC unroll 1
  for (int64_t offset = 0; offset < lines * kLineBytes; offset += kLineBytes, to += line_pairs) {
#pragma GCC unroll 2
    for (int pair = 0; pair < kQuadPairs; ++pair) {
      const auto [low, high] = interleave(load(keys[2 * pair] + offset), load(keys[(2 * pair) + 1] + offset));
      to[pair].low = low;
      to[pair].high = high;
    }
  }
}

// A row's P for four keys.
using QuadProbs = std::array<Pairs, kQuadPairs>;

// The accumulators of `Rows` rows, out of a KV head's `AllRows`, in one line of channels.
template <int Rows, int AllRows>
class LineAcc {
 public:
  // `rescales` holds the factor that each row's accumulator needs.
  HEEDFUL_RULE LineAcc(const Interleaved* before, const Quad* rescales) {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      acc_[row] = {before[row].low * rescales[row][0], before[row].high * rescales[row][0]};
    }
  }

  // `probs` is [four keys][row]. Once all the rows are done, it has prefetched as much as they have read.
  HEEDFUL_RULE void add(const Interleaved* values, const QuadProbs* probs, int quads, Prefetcher& next) {
#pragma GCC unroll 1
    for (int quad = 0; quad < quads; ++quad, values += kQuadPairs, probs += AllRows) {
      if (quad % (AllRows / Rows) == 0) next.fetch();
#pragma GCC unroll 2
      for (int pair = 0; pair < kQuadPairs; ++pair) {
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) {
          const auto both = bits_as<Floats>(Words{} + probs[row][pair]);
          acc_[row].low = add_pairs(acc_[row].low, values[pair].low, both);
          acc_[row].high = add_pairs(acc_[row].high, values[pair].high, both);
        }
      }
    }
  }

  HEEDFUL_RULE void write(Interleaved* to) const {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) to[row] = {acc_[row].low, acc_[row].high};
  }

 private:
  std::array<Interleaved, Rows> acc_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
