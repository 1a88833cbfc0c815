// Turns a tile of FP8 in shared memory into one of 16 bits.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/arch/numbers.cuh"

namespace heedful::tile {

// Thread `turn` of the kRowThreads that share a row. Neighbouring lanes should have neighbouring rows, which the
// swizzle puts in different banks. Shared memory answers slowly while the tensor cores use it, so kAhead loads lead.
template <core::DType kFrom, core::DType kTo, int kRowThreads, int kAhead, class Narrow, class Wide>
HEEDFUL_DEVICE void widen_row(const Narrow& narrow, int row, Wide& wide, int wide_row, int turn) {
  constexpr int kSteps = Wide::kRowChunks / 2 / kRowThreads;
  const uint32_t source = narrow.address(row, turn);
  const uint32_t destination = wide.address(wide_row, 2 * turn);
  uint4 chunks[kSteps];
#pragma unroll
  for (int step = -kAhead; step < kSteps; ++step) {
    if (step >= 0) {
      const uint4 chunk = chunks[step];
      const int first = 2 * step * kRowThreads;
      arch::store_chunk(Wide::moved_along(destination, first), arch::widen_fp8<kFrom, kTo>(chunk.x, chunk.y));
      arch::store_chunk(Wide::moved_along(destination, first + 1), arch::widen_fp8<kFrom, kTo>(chunk.z, chunk.w));
    }
    const int next = step + kAhead;
    if (next < kSteps) chunks[next] = arch::load_chunk(Narrow::moved_along(source, next * kRowThreads));
  }
}

}  // namespace heedful::tile
