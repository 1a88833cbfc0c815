// How the tensor cores of Hopper and Blackwell find an operand in shared memory.
#pragma once

#include <cstdint>

#include "cuda/arch/memory.cuh"

namespace heedful::arch {

// An operand in swizzled panels (memory.cuh). Only the descriptor's low word varies.
struct SharedOperand {
  uint32_t low;

  // Eight rows apart by 1024 bytes; the 128-byte swizzle.
  static constexpr uint64_t kHigh = (uint64_t{1024 / 16} << 32U) | (uint64_t{1} << 62U);

  // `panel_bytes` matters only to a transposed operand, whose N runs along the rows and across panels.
  static HEEDFUL_DEVICE SharedOperand at(uint32_t address, uint32_t panel_bytes = 16) {
    constexpr uint32_t kAddressMask = 0x3FFFF;  // in a cluster, the bits above name the block
    return {((address & kAddressMask) / 16) | (panel_bytes / 16 << 16U)};
  }
  HEEDFUL_DEVICE SharedOperand advanced(uint32_t bytes) const { return {low + (bytes / 16)}; }
  HEEDFUL_DEVICE uint64_t descriptor() const { return kHigh | low; }
};

inline constexpr int kStepBytes = 32;  // of K, in one product

// The bytes from a tile's start to a step's operand, where K runs along the tile's rows, and where it runs down them.
template <class Tile>
HEEDFUL_DEVICE constexpr uint32_t step_along_rows(int step) {
  constexpr int kStepsPerPanel = kPanelRowBytes / kStepBytes;
  return (step / kStepsPerPanel * Tile::kPanelBytes) + (step % kStepsPerPanel * kStepBytes);
}
HEEDFUL_DEVICE constexpr uint32_t step_down_rows(int step) { return step * (kStepBytes / 2) * kPanelRowBytes; }

// How B lies in shared memory. On Hopper, only 16-bit operands can run along N.
enum class Along : uint8_t { kK, kN };

}  // namespace heedful::arch
