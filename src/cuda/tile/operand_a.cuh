// Loads a warp's 16 rows of a swizzled tile into registers, as an MMA's A operand.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/tile/fragment.cuh"

namespace heedful::tile {

// Loads the 16 channels from 16 x `step` on. The tile holds kStored, which is kType or an FP8 to convert to it.
template <DType kType, DType kStored, class Tile>
HEEDFUL_DEVICE void load_operand_a(uint32_t (&words)[4], Tile& tile, int first_row, int step) {
  if constexpr (core::is_fp8(kStored)) {
    const auto pair_at = [&](int word) -> uint32_t {
      return *static_cast<const uint16_t*>(
          tile.at(first_row + row_in_warp(word % 2), (16 * step) + (word / 2 * 8) + lane_column()));
    };
    const uint4 pairs =
        arch::convert_fp8<kStored, kType>(pair_at(0) | (pair_at(1) << 16U), pair_at(2) | (pair_at(3) << 16U));
    words[0] = pairs.x;
    words[1] = pairs.y;
    words[2] = pairs.z;
    words[3] = pairs.w;
  } else {
    arch::ldmatrix(
        words,
        Tile::moved_along(tile.address(first_row + (arch::lane() % kWarpRows), arch::lane() / kWarpRows), 2 * step));
  }
}

}  // namespace heedful::tile
