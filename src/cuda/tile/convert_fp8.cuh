// Converts a tile of FP8 in shared memory to FP16 or BF16.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/arch/numbers.cuh"

namespace heedful::tile {

// Converts the slice of a row that falls to `row_thread` of kRowThreads. Neighbouring lanes should have neighbouring
// rows, which the swizzle puts in different banks. Shared memory answers slowly while the tensor cores use it, so the
// loads run kAhead steps ahead of the stores.
template <core::DType kFrom, core::DType kTo, int kRowThreads, int kAhead, class Fp8Tile, class Converted>
HEEDFUL_DEVICE void convert_row(const Fp8Tile& fp8, int row, Converted& converted, int converted_row, int row_thread) {
  constexpr int kSteps = Converted::kRowChunks / 2 / kRowThreads;
  const uint32_t source = fp8.address(row, row_thread);
  const uint32_t destination = converted.address(converted_row, 2 * row_thread);
  uint4 chunks[kSteps];
#pragma unroll
  for (int step = -kAhead; step < kSteps; ++step) {
    if (step >= 0) {
      const uint4 chunk = chunks[step];
      const int first = 2 * step * kRowThreads;
      arch::store_chunk(Converted::moved_along(destination, first), arch::convert_fp8<kFrom, kTo>(chunk.x, chunk.y));
      arch::store_chunk(Converted::moved_along(destination, first + 1),
                        arch::convert_fp8<kFrom, kTo>(chunk.z, chunk.w));
    }
    const int next = step + kAhead;
    if (next < kSteps) chunks[next] = arch::load_chunk(Fp8Tile::moved_along(source, next * kRowThreads));
  }
}

}  // namespace heedful::tile
