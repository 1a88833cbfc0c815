// The descriptors by which wgmma and tcgen05.mma find an operand in shared memory.
#pragma once

#include <cstdint>

#include "cuda/arch/memory.cuh"

namespace heedful::arch {

// An operand in swizzled panels (memory.cuh). Only the descriptor's low word varies.
struct SharedOperand {
  uint32_t low;

  // The high word says that groups of eight rows are 1024 bytes apart, with the 128-byte swizzle.
  static constexpr uint64_t kHigh = (uint64_t{1024 / 16} << 32U) | (uint64_t{1} << 62U);

  // `panel_bytes` matters only to a transposed operand, whose N runs along the rows and across panels.
  static HEEDFUL_DEVICE SharedOperand at(uint32_t address, uint32_t panel_bytes = 16) {
    constexpr uint32_t kAddressMask = 0x3FFFF;  // in a cluster, the bits above name the CTA
    return {((address & kAddressMask) / 16) | (panel_bytes / 16 << 16U)};
  }
  HEEDFUL_DEVICE SharedOperand advanced(uint32_t bytes) const { return {low + (bytes / 16)}; }
  HEEDFUL_DEVICE uint64_t descriptor() const { return kHigh | low; }
};

inline constexpr int kStepBytes = 32;  // a step is what one MMA instruction takes of the K dimension

// These return the byte offset of a step in a tile whose K dimension runs along its rows, or down them.
template <class Tile>
HEEDFUL_DEVICE constexpr uint32_t step_along_rows(int step) {
  constexpr int kStepsPerPanel = kPanelRowBytes / kStepBytes;
  return (step / kStepsPerPanel * Tile::kPanelBytes) + (step % kStepsPerPanel * kStepBytes);
}
HEEDFUL_DEVICE constexpr uint32_t step_down_rows(int step) { return step * (kStepBytes / 2) * kPanelRowBytes; }

// Whether B is K-major or N-major in shared memory. On Hopper, only 16-bit operands can be N-major.
enum class Along : uint8_t { kK, kN };

}  // namespace heedful::arch
