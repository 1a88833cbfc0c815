// The kernels on the BF16 dot products of AVX-512. The rule at the top of ../kernels.cpp holds here too.
#include "cpu/kernels/bf16/banded_rows.hpp"
#include "cpu/kernels/bf16/products.hpp"
#include "cpu/kernels/many_rows.hpp"

namespace heedful::cpu::HEEDFUL_ISA {
namespace {

struct OnVectors {
  static constexpr int kMemoryBoundRows = 0;

  // A few rows of `left` at a time, whose pairs are broadcast.
  template <int Vectors, bool Adds>
  HEEDFUL_RULE static void multiply(LeftOperand left, const Pairs* right, int chunks, float* to, Prefetchers& next) {
    constexpr int kHeight = kVectorRegisters / 2 / Vectors;
    for (int first = 0; first < kSquare; first += kHeight, to += kHeight * kSquare) {
      std::array<PerRow<Vectors>, kHeight> acc{};
      const auto* rows = reinterpret_cast<const std::byte*>(left.data) + (first * left.row_bytes);
      for (int chunk = 0; chunk < chunks; ++chunk, rows += left.chunk_bytes) {
        next.fetch();
#pragma GCC unroll 2
        for (int pair = 0; pair < kChunk / 2; ++pair) {
          PerRow<Vectors> columns;
#pragma GCC unroll 2
          for (int vector = 0; vector < Vectors; ++vector) {
            columns[vector] = load(right + (chunk * kChunkPairs<kSquare>)+(pair * kSquare) + (vector * kLanes));
          }
#pragma GCC unroll 16
          for (int row = 0; row < kHeight; ++row) {
            const auto pairs =
                bits_as<Floats>(Words{} + load<Pairs>(rows + (row * left.row_bytes) + (pair * sizeof(Pairs))));
#pragma GCC unroll 2
            for (int vector = 0; vector < Vectors; ++vector) {
              acc[row][vector] = add_pairs(acc[row][vector], columns[vector], pairs);
            }
          }
        }
      }
#pragma GCC unroll 16
      for (int row = 0; row < kHeight; ++row) {
#pragma GCC unroll 2
        for (int vector = 0; vector < Vectors; ++vector) {
          float* const sum = to + (row * kSquare) + (vector * kLanes);
          store(sum, Adds ? load(sum) + acc[row][vector] : acc[row][vector]);
        }
      }
    }
  }
};

}  // namespace

constinit const BlockKernel kBf16ManyRows =
    block_kernel<ManyRows<Bf16Products<OnVectors>>>("avx512_bf16 many rows in pairs");
constinit const BlockKernel kBandedRows = block_kernel<BandedRows>("avx512_bf16 banded rows");

}  // namespace heedful::cpu::HEEDFUL_ISA
