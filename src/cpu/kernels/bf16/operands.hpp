// Q, K and V as BF16 products take them, with the axis that is summed over in pairs. Nothing is rounded, since BF16
// holds every FP8 number too.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/kernels/bf16/instructions.hpp"
#include "cpu/kernels/panel.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// Products sum over chunks of this many channels or keys, which fill a row of an AMX tile.
inline constexpr int kChunk = 2 * kLanes;
// A product is a square of four tiles, so that each that is loaded serves twice.
inline constexpr int kSquare = 2 * kLanes;

// The right operand of a product is [pair of channels or keys][row of a panel].
template <int PanelRows>
inline constexpr int kChunkPairs = kChunk / 2 * PanelRows;

// The left operand of a product: where it starts, and the bytes from one row or chunk to the next.
struct LeftOperand {
  const uint16_t* data;
  int64_t row_bytes;
  int64_t chunk_bytes;
};

// Writes whole chunks for a vector of rows, whose channels are padded to whole vectors.
template <int PanelRows>
void pack_queries(const float* by_row, int dim, Pairs* to) {
  for (int channel = 0; channel < core::round_up(dim, kChunk); channel += kLanes) {
    const auto columns = channel < dim ? load_transposed(by_row + channel, kByRowStride) : std::array<Floats, kLanes>{};
#pragma GCC unroll 8
    for (int lane = 0; lane < kLanes; lane += 2, to += PanelRows) {
      store(to, pair_up(bits_as<Words>(columns[lane]), bits_as<Words>(columns[lane + 1])));
    }
  }
}

// With few rows the products are too short to hide the next tile's fetch, so packing asks for as much as it reads.
HEEDFUL_RULE void fetch_while_packing(int64_t bytes, Prefetchers& next) {
  for (; bytes > 0; bytes -= 2 * Prefetcher::kFetchBytes) next.fetch();
}

// [chunk of channels][key][channel]. MLA's latents follow its rope keys, as further chunks.
class PackedKeys {
 public:
  [[gnu::noinline]] void pack(HeadRows rows, DType type, int count, int dim, int first_chunk, Prefetchers& next) {
    with_float_type(type, [=, this, &next](auto tag) {
      constexpr int64_t kBytes = core::element_bytes(tag());
      for (int key = 0; key < count; ++key) {
        const std::byte* from = rows[key];
        const std::byte* ahead = rows[core::min(key + kRowsAhead, count - 1)];
        uint16_t* to = &numbers_[(first_chunk * kChunkNumbers) + (key * kChunk)];
        if (key % kKeysPerFetch == 0) fetch_while_packing(kKeysPerFetch * dim * kBytes, next);
        for (int channel = 0; channel < dim; channel += kChunk, to += kChunkNumbers) {
          __builtin_prefetch(ahead + (channel * kBytes));
          const int second = channel + kLanes;
          store(to, load_as_bfloat16<tag()>(from + (channel * kBytes)));
          store(to + kLanes, second < dim ? load_as_bfloat16<tag()>(from + (second * kBytes)) : HalfWords{});
        }
      }
    });
  }

  LeftOperand from(int key) const { return {&numbers_[key * kChunk], kLineBytes, kChunkNumbers * sizeof(uint16_t)}; }

 private:
  template <DType Type>
  HEEDFUL_RULE static HalfWords load_as_bfloat16(const void* from) {
    if constexpr (Type == DType::kBFloat16) return load<HalfWords>(from);
    return __builtin_convertvector(bits_as<Words>(load_as_floats<Type>(from)) >> 16, HalfWords);
  }

  static constexpr int kKeysPerFetch = 2;
  // The spare keys take a square's overrun, and keep the chunks off each other's cache sets.
  static constexpr int64_t kChunkNumbers = int64_t{kMaxTileKeys + kSquare + 1} * kChunk;

  alignas(kLineBytes) std::array<uint16_t, kChunkNumbers * (2 * kMaxDim / kChunk)> numbers_;
};

// [channel][key]. A product may start at any key and runs on to a whole chunk. P is 0 there, but the values
// must be finite, so the keys are followed by zeros.
class PackedValues {
 public:
  [[gnu::noinline]] void pack(HeadRows rows, DType type, int count, int dim, Prefetchers& next) {
    with_float_type(type, [=, this, &next](auto tag) {
      for (int key = 0; key < core::min(count + kChunk - 1, kMaxTileKeys); key += kChunk) {
        std::array<const std::byte*, kChunk> chunk;
        for (int i = 0; i < kChunk; ++i) chunk[i] = key + i < count ? rows[key + i] : kZeros.data();
        transpose_chunk<tag()>(chunk, dim, &numbers_[key], next);
      }
    });
  }

  LeftOperand from(int channel, int key) const {
    return {&numbers_[(channel * kRowNumbers) + key], kRowNumbers * sizeof(uint16_t), kLineBytes};
  }

 private:
  template <DType Type>
  HEEDFUL_RULE static void transpose_chunk(const std::array<const std::byte*, kChunk>& rows, int dim, uint16_t* to,
                                           Prefetchers& next) {
    for (int channel = 0; channel < dim; channel += kLanes) {
      fetch_while_packing(kChunk * kLanes * core::element_bytes(Type), next);
      const auto value = [&](int key) {
        return bits_as<Words>(load_as_floats<Type>(rows[key] + (channel * core::element_bytes(Type))));
      };
      std::array<Floats, kLanes> pairs;
#pragma GCC unroll 16
      for (int pair = 0; pair < kLanes; ++pair) {
        pairs[pair] = bits_as<Floats>((value(2 * pair) >> 16) | value((2 * pair) + 1));
      }
      transpose(pairs);
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane, to += kRowNumbers) store(to, pairs[lane]);
    }
  }

  // The last chunk is never written, and so stays zero.
  static constexpr int64_t kRowNumbers = kMaxTileKeys + kChunk;
  static constexpr std::array<std::byte, sizeof(FloatRow)> kZeros{};

  alignas(kLineBytes) std::array<uint16_t, kMaxDim * kRowNumbers> numbers_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
