// Multiplies squares on AMX tiles.
//
// The tile instructions are written out because GCC's intrinsics take no constant expression for a register, and do not
// tell the optimiser that they read memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels/bf16/operands.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// While one lives, this thread has eight tiles of kLanes cache lines. Releasing them makes context switches cheaper.
class TileRegisters {
 public:
  TileRegisters() { asm volatile("ldtilecfg %0" : : "m"(kShapes)); }
  ~TileRegisters() { asm volatile("tilerelease"); }
  TileRegisters(const TileRegisters&) = delete;
  TileRegisters& operator=(const TileRegisters&) = delete;

 private:
  struct alignas(kLineBytes) Shapes {
    uint8_t palette;
    std::array<uint8_t, 15> reserved;
    std::array<uint16_t, 16> row_bytes;
    std::array<uint8_t, 16> rows;
  };
  static constexpr Shapes kShapes{1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

template <int Tile>
HEEDFUL_RULE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
HEEDFUL_RULE void load_tile(const void* from, int64_t row_bytes) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(row_bytes) : "memory");
}

// For what will not be read again soon, and should not push the rest out of L1.
template <int Tile>
HEEDFUL_RULE void stream_tile(const void* from, int64_t row_bytes) {
  asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(row_bytes) : "memory");
}

template <int Tile>
HEEDFUL_RULE void store_tile(void* to, int64_t row_bytes) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(Tile), "r"(to), "r"(row_bytes) : "memory");
}

// Sum[i][j] += Left[i][n] . Right[n][j], where each operand is a pair of BF16 numbers. Subnormals count as zero.
template <int Sum, int Left, int Right>
HEEDFUL_RULE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(Left), "i"(Right));
}

class OnTiles {
 public:
  static constexpr int kMemoryBoundRows = kSquare;

  // Tile registers are not renamed, so each is loaded as late as it can be, when its last reader is done.
  template <int Vectors, bool Adds>
  HEEDFUL_RULE static void multiply(LeftOperand left, const Pairs* right, int chunks, float* to, Prefetchers& next) {
    if constexpr (Adds) {
      for_square<Vectors>([=](auto tile, int offset) { load_tile<tile()>(to + offset, kPanelRowBytes); });
    } else {
      for_square<Vectors>([](auto tile, int /*offset*/) { zero_tile<tile()>(); });
    }
    const auto* rows = reinterpret_cast<const std::byte*>(left.data);
    for (int chunk = 0; chunk < chunks; ++chunk, rows += left.chunk_bytes, right += kChunkPairs<kSquare>) {
      stream_tile<kUpperLeft>(rows, left.row_bytes);
      load_tile<kFirstRight>(right, kPanelRowBytes);
      multiply_tiles<0, kUpperLeft, kFirstRight>();
      if constexpr (Vectors == 2) {
        load_tile<kSecondRight>(right + kLanes, kPanelRowBytes);
        multiply_tiles<1, kUpperLeft, kSecondRight>();
      }
      stream_tile<kLowerLeft>(rows + (kLanes * left.row_bytes), left.row_bytes);
      multiply_tiles<2, kLowerLeft, kFirstRight>();
      if constexpr (Vectors == 2) multiply_tiles<3, kLowerLeft, kSecondRight>();
      next.fetch();
    }
    for_square<Vectors>([=](auto tile, int offset) { store_tile<tile()>(to + offset, kPanelRowBytes); });
  }

 private:
  static constexpr int64_t kPanelRowBytes = kSquare * sizeof(float);

  // Tiles 0 to 3 are the square of accumulators.
  static constexpr int kUpperLeft = 4;
  static constexpr int kLowerLeft = 5;
  static constexpr int kFirstRight = 6;
  static constexpr int kSecondRight = 7;

  // Calls visit(tile, its offset in a panel's floats) for the square of accumulators, or for its first column.
  template <int Vectors, class Visit>
  HEEDFUL_RULE static void for_square(Visit visit) {
    visit(std::integral_constant<int, 0>{}, 0);
    if constexpr (Vectors == 2) visit(std::integral_constant<int, 1>{}, kLanes);
    visit(std::integral_constant<int, 2>{}, kLanes * kSquare);
    if constexpr (Vectors == 2) visit(std::integral_constant<int, 3>{}, (kLanes * kSquare) + kLanes);
  }
};

}  // namespace heedful::cpu::HEEDFUL_ISA
