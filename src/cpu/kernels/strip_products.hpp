// The two products of FewRows, for one strip and a few rows, which share each vector of K or V. Channels lie along the
// lanes, and K and V are widened in registers on their way from the cache.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels/strips.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

inline constexpr int kMostStripRows = 4;

// Multiplies FP32 queries by keys of any type.
template <DType Type>
struct WidenedDots {
  static constexpr DType kKeyType = Type;
  static constexpr int kChannels = kLanes;
  using Query = float;

  static HEEDFUL_RULE Floats load_keys(const std::byte* from) { return load_as_floats<Type>(from); }
  static HEEDFUL_RULE Floats add(Floats sums, Floats keys, Floats queries) { return sums + (keys * queries); }
};

#ifdef __AVX512BF16__
// Multiplies BF16 queries by BF16 keys, two channels to a lane.
struct PairedDots {
  static constexpr DType kKeyType = DType::kBFloat16;
  static constexpr int kChannels = 2 * kLanes;
  using Query = uint16_t;

  static HEEDFUL_RULE Floats load_keys(const std::byte* from) { return load(from); }
  static HEEDFUL_RULE Floats add(Floats sums, Floats keys, Floats queries) { return add_pairs(sums, keys, queries); }
};
#endif

// Calls use(channel) for every `Channels` of a row, and prefetches as much of the later strip's rows from `First` to
// `End`.
template <DType Type, int Channels, int First, int End, class Use>
HEEDFUL_RULE void along_rows(const Strip& strip, int64_t dim, Use use) {
  constexpr int64_t kBytes = core::element_bytes(Type);
  constexpr int kLineChannels = kLineBytes / kBytes;
  int64_t channel = 0;
  for (; channel + kLineChannels <= dim; channel += kLineChannels) {
#pragma GCC unroll 4
    for (int key = First; key < End; ++key) __builtin_prefetch(strip.ahead[key] + (channel * kBytes));
#pragma GCC unroll 4
    for (int step = 0; step < kLineChannels; step += Channels) use(channel + step);
  }
  if (Channels == kLineChannels || channel == dim) return;
#pragma GCC unroll 4
  for (int key = First; key < End; ++key) __builtin_prefetch(strip.ahead[key] + (channel * kBytes));
  for (; channel < dim; channel += Channels) use(channel);
}

template <int Rows>
using StripVectors = std::array<std::array<Floats, kStripKeys>, Rows>;

// For the strip's keys from `First` on.
template <class Dots, int Rows, int First = 0>
HEEDFUL_RULE void add_dots(const Strip& strip, const typename Dots::Query* queries, int64_t dim,
                           StripVectors<Rows>& sums) {
  // So that their sums take at most half of the registers.
  constexpr int kKeys = Rows * kStripKeys <= kVectorRegisters / 2 ? kStripKeys : kStripKeys / 2;
  along_rows<Dots::kKeyType, Dots::kChannels, First, First + kKeys>(strip, dim, [&](int64_t channel) {
    std::array<Floats, Rows> query;
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) query[row] = load_once(queries + (row * dim) + channel);
#pragma GCC unroll 4
    for (int key = First; key < First + kKeys; ++key) {
      const Floats x = Dots::load_keys(strip.rows[key] + (channel * core::element_bytes(Dots::kKeyType)));
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) sums[row][key] = Dots::add(sums[row][key], x, query[row]);
    }
  });
  if constexpr (First + kKeys < kStripKeys) add_dots<Dots, Rows, First + kKeys>(strip, queries, dim, sums);
}

// Calls use(row, its dot product with each key). `queries` is [row][dim].
template <class Dots, int Rows, class Use>
HEEDFUL_RULE void multiply_keys(const Strip& strip, const typename Dots::Query* queries, int64_t dim, float scale,
                                Use use) {
  StripVectors<Rows> sums{};
  add_dots<Dots, Rows>(strip, queries, dim, sums);
  // As many rows as a vector has quads are added up together.
  constexpr int kTogether = core::min(Rows, kLanes / kQuad);
#pragma GCC unroll 4
  for (int first = 0; first < Rows; first += kTogether) {
    std::array<Floats, kTogether> rows;
#pragma GCC unroll 4
    for (int row = 0; row < kTogether; ++row) rows[row] = sum_within_quads(sums[core::min(first + row, Rows - 1)]);
    each_quad<kTogether>(sum_across_quads<kTogether>(rows.data()) * scale, [&](int row, Quad dots) {
      if (first + row < Rows) use(first + row, dots);
    });
  }
}

// Adds each row's weighted values to `sums`, which is [row][dim]. weight_of(row, key) gives a float.
template <DType Type, int Rows, class WeightOf>
HEEDFUL_RULE void multiply_values(const Strip& strip, WeightOf weight_of, float* sums, int64_t dim) {
  StripVectors<Rows> weights;
#pragma GCC unroll 4
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int key = 0; key < kStripKeys; ++key) weights[row][key] = splat(weight_of(row, key));
  }
  along_rows<Type, kLanes, 0, kStripKeys>(strip, dim, [&](int64_t channel) {
    std::array<Floats, Rows> sum;
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) sum[row] = load(sums + (row * dim) + channel);
#pragma GCC unroll 4
    for (int key = 0; key < kStripKeys; ++key) {
      const Floats x = load_as_floats<Type>(strip.rows[key] + (channel * core::element_bytes(Type)));
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) sum[row] += x * weights[row][key];
    }
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) store(sums + (row * dim) + channel, sum[row]);
  });
}

}  // namespace heedful::cpu::HEEDFUL_ISA
