// What the two products of FewRows share. Channels lie along the lanes, and K and V are converted in registers on their
// way from the cache.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "cpu/kernels/strips.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// What a product needs besides the cache.
struct Operands {
  Floats* vectors;     // the queries or the accumulators, as [group][vector of channels][row]
  Quad* scores;        // or P, as [strip][row]
  const Quad* scales;  // of the scores, by row
  int64_t row_vectors;
  int64_t strip_quads;
  bool adds;  // to the scores that are there

  HEEDFUL_RULE Floats* vectors_of(const Sweep& sweep) const { return vectors + (sweep.first_row * row_vectors); }
  HEEDFUL_RULE Quad* scores_of(const Sweep& sweep) const {
    return scores + (sweep.index * strip_quads) + sweep.first_row;
  }
};

using Product = void (*)(const Sweep& sweep, const Operands& operands);
// By depth and by the rows of a group, each less one.
using Products = std::array<std::array<Product, kGroupRows>, kMaxDepth>;

template <template <class, int, int> class Kind, class Reader>
inline constexpr Products kProducts = []<int... Row>(std::integer_sequence<int, Row...>) {
  return Products{{{Kind<Reader, Row + 1, 1>::multiply...}, {Kind<Reader, Row + 1, kMaxDepth>::multiply...}}};
}(std::make_integer_sequence<int, kGroupRows>{});

// Whether the P of one strip stays in registers. AVX2 has too few for that of a large group.
HEEDFUL_RULE constexpr bool can_hold_probs(int rows) { return kLanes != 8 || rows <= kGroupRows / 2; }

// Two vectors of channels at a time share each broadcast of P. With AVX-512, BF16 and E4M3 also convert faster so.
HEEDFUL_RULE constexpr int step_vectors(int rows, int64_t vector_bytes) {
  return vector_bytes < kLineBytes && (kLanes == 16 || !can_hold_probs(rows)) ? 2 : 1;
}

// Reads a cache of any type as floats.
template <DType Type>
struct Converted {
  static constexpr int64_t kVectorBytes = int64_t{kLanes} * core::element_bytes(Type);
  static constexpr float kLoadScale = load_scale_of(Type);

  template <int Count>
  static HEEDFUL_RULE std::array<Floats, Count> read(const std::byte* from) {
    if constexpr (Count == 1) {
      return {load_unscaled<Type>(from)};
    } else {
      return load_two_unscaled<Type>(from);
    }
  }
  static HEEDFUL_RULE Floats add(Floats acc, Floats a, Floats b) { return acc + (a * b); }
};

#ifdef __AVX512BF16__
// Reads BF16 keys for BF16 queries, two channels to a lane.
struct Paired {
  static constexpr int64_t kVectorBytes = sizeof(Floats);
  static constexpr float kLoadScale = 1.0F;

  template <int Count>
  static HEEDFUL_RULE std::array<Floats, Count> read(const std::byte* from) {
    return {load(from)};
  }
  static HEEDFUL_RULE Floats add(Floats acc, Floats a, Floats b) { return add_pairs(acc, a, b); }
};
#endif

// Puts a row's channels into the order in which a group of `rows` reads them, or back.
template <Order To>
void reorder(DType cache_type, int rows, float* channels, int vectors) {
  const int vector_bytes = kLanes * core::element_bytes(cache_type);
  if (step_vectors(rows, vector_bytes) == 1) return;
  const int line_vectors = kLineBytes / vector_bytes;
  for (int vector = 0; vector < vectors - (vectors % line_vectors); vector += 2) {
    reorder_two<To>(cache_type, channels + (vector * kLanes));
  }
}

// Reads `Keys` of a sweep from `First` on, and prefetches those of them that are in its first strip.
template <class Reader, int First, int Keys>
class SweepRows {
 public:
  HEEDFUL_RULE explicit SweepRows(const Sweep& sweep) {
#pragma GCC unroll 8
    for (int key = 0; key < Keys; ++key) rows_[key] = sweep.strip.row(First + key);
#pragma GCC unroll 4
    for (int key = 0; key < kFetched; ++key) ahead_[key] = sweep.ahead.row(First + key);
  }

  // Calls use<Count>(read) along one KV head's rows, where read(key) gives the next `Count` vectors: `Step` of them
  // within whole lines, and one after that.
  template <int Step, class Use>
  HEEDFUL_RULE void along(int64_t offset, int64_t bytes, Use use) const {
    const int64_t end = offset + bytes;
    const int64_t lines_end = end - (bytes & (kLineBytes - 1));
#pragma GCC unroll 1
    for (; offset != lines_end; offset += kLineBytes) {
      prefetch(offset);
#pragma GCC unroll 4
      for (int byte = 0; byte < kLineBytes; byte += Step * Reader::kVectorBytes) take<Step>(offset + byte, use);
    }
    if (Reader::kVectorBytes == kLineBytes || offset == end) [[likely]] {
      return;
    }
    prefetch(offset);
#pragma GCC unroll 1
    for (; offset != end; offset += Reader::kVectorBytes) take<1>(offset, use);
  }

 private:
  static constexpr int kFetched = core::clamp(kStripKeys - First, 0, Keys);

  // Zen 4 draws about a tenth more from memory this way than with prefetches into L1.
  HEEDFUL_RULE void prefetch(int64_t offset) const {
    constexpr int kIntoL2 = 2;
#pragma GCC unroll 4
    for (int key = 0; key < kFetched; ++key) __builtin_prefetch(ahead_[key] + offset, 0, kIntoL2);
  }

  template <int Count, class Use>
  HEEDFUL_RULE void take(int64_t offset, Use use) const {
    use.template operator()<Count>([&](int key) { return Reader::template read<Count>(rows_[key] + offset); });
  }

  std::array<const std::byte*, Keys> rows_;
  StripRows ahead_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
