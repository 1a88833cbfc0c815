// What the simulator keeps in a CUtensorMap, and how a box of it lies in shared memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace ptxsim {

// A swizzle permutes the 16-byte chunks of each `span` bytes by their address. A span of 16 is none.
constexpr uint32_t swizzled(uint32_t offset, uint32_t span) { return offset ^ ((offset >> 3U) & (span - 16)); }

struct TensorMap {
  static constexpr uint32_t kTag = 0x50414D54;
  static constexpr size_t kMaxAxes = 5;
  // On Blackwell this flag lets TMA read so many bytes from the base on, in place of what is out of bounds.
  // It lies where the driver's does, since callers clear it.
  static constexpr uint64_t kIsLarge = uint64_t{1} << 21U;
  static constexpr uint64_t kLargeBytes = 128 << 10;
  using Corner = std::array<int32_t, kMaxAxes>;

  uint64_t base = 0;
  uint64_t flags = 0;
  std::array<uint64_t, kMaxAxes> sizes{1, 1, 1, 1, 1};
  std::array<uint64_t, kMaxAxes> byte_strides{};  // the first is the size of an element
  std::array<uint16_t, kMaxAxes> box{1, 1, 1, 1, 1};
  uint16_t axes = 0;
  uint32_t swizzle_span = 16;
  uint32_t tag = kTag;

  uint64_t stand_in_bytes() const { return (flags & kIsLarge) != 0 ? kLargeBytes : 1; }
  uint32_t row_bytes() const { return box[0] * byte_strides[0]; }
  uint32_t rows() const { return box[1] * box[2] * box[3] * box[4]; }
  // A row that is shorter than the swizzle's span takes a whole one, and leaves the rest of it alone.
  uint32_t row_pitch() const { return std::max<uint32_t>(row_bytes(), swizzle_span); }
};

}  // namespace ptxsim
