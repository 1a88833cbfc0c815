// What the kernel for many rows shares with the classes that do its products.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/kernels/prefetcher.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// One panel's rows against some of a tile's keys.
struct Step {
  int first_row;
  int last_row;
  core::KeyRange keys;
  int tile_offset;
  float* scores;  // [key][row]
  float* acc;     // [channel][row]
};

// A number for each of a panel's rows.
template <int Vectors>
using PerRow = std::array<Floats, Vectors>;

// The tensors that are multiplied in a term of the scores: Q and K, or in MLA also the latent queries and V.
enum class Term : uint8_t { kKeys, kLatents };

// Between the rows of a vector on their way to be transposed.
inline constexpr int64_t kByRowStride = kMaxDim + kLineFloats;

// Where `row` lies in a [panel][channel][row] array of `dim` channels.
template <int PanelRows>
HEEDFUL_RULE int64_t panel_offset(int row, int dim) {
  return (int64_t{row / PanelRows} * dim * PanelRows) + (row % PanelRows);
}

}  // namespace heedful::cpu::HEEDFUL_ISA
