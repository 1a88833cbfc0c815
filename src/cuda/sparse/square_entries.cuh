// A square's entry is what its row's list holds for it: a pattern's index, or its one bias.
#pragma once

#include "cuda/arch/numbers.cuh"
#include "cuda/sparse/dense_squares.hpp"

namespace heedful::sparse {

// These stand in place of a pattern's index, or of a bias, whose bits they make a NaN.
inline constexpr int32_t kHidden = -2;
inline constexpr int32_t kVaried = -1;

HEEDFUL_DEVICE int32_t bias_entry(uint32_t bits, core::DType type) {
  const float bias = type == core::DType::kFloat32   ? __uint_as_float(bits)
                     : type == core::DType::kFloat16 ? arch::unpack<core::DType::kFloat16>(bits).x
                                                     : arch::unpack<core::DType::kBFloat16>(bits).x;
  return isnan(bias) ? kVaried : __float_as_int(bias);
}

// Calls body(the bits of an element that hides its key), in an unsigned type of the element's size.
template <class Body>
void with_hiding_element(core::DType type, Body body) {
  switch (type) {
    case core::DType::kBool: return body(uint8_t{0});
    case core::DType::kFloat32: return body(uint32_t{0xFF800000});
    case core::DType::kFloat16: return body(uint16_t{0xFC00});
    default: return body(uint16_t{0xFF80});
  }
}

// A warp lists a row's squares that are not hidden. `entries` has one for every square, and may be the lists' memory.
HEEDFUL_DEVICE void list_row(const DenseSquares& squares, int64_t row, const int32_t* entries) {
  const int64_t start = row * squares.key_blocks();
  int32_t count = 0;
#pragma unroll 1
  for (int32_t first = 0; first < squares.key_blocks(); first += arch::kWarpThreads) {
    const int32_t column = first + arch::lane();
    const int32_t entry = column < squares.key_blocks() ? entries[start + column] : kHidden;
    __syncwarp();  // The list may overwrite what it is made from.
    const uint32_t listed = __ballot_sync(arch::kAllLanes, entry != kHidden);
    const int64_t place = start + count + __popc(listed & ((1U << arch::lane()) - 1));
    if (entry != kHidden) {
      squares.indices[place] = column;
      squares.pattern_indices[place] = entry;
    }
    count += __popc(listed);
  }
  if (arch::lane() == 0) squares.counts[row] = count;
}

}  // namespace heedful::sparse
