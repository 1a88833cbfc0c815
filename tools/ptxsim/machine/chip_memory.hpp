// A CTA's shared or tensor memory. It starts poisoned, and knows which parts asynchronous work still holds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace ptxsim {

class WorkQueue;

inline constexpr std::byte kPoison{0xFF};  // NaN in every float format, and -1

enum class Access : uint8_t { kRead, kWrite };

// An instruction whose work is in flight.
struct Holder {
  const WorkQueue* queue = nullptr;
  uint32_t instruction = 0;
};

class ChipMemory {
 public:
  // Offsets run from `start` to `end`. They are watched in cells, whose size is a power of two.
  ChipMemory(const char* name, uint32_t start, uint32_t end, uint32_t cell_bytes);

  // An ordinary access, within one cell.
  std::byte* touch(uint32_t offset, uint32_t bytes, Access access) {
    if (offset < start_ || uint64_t{offset} + bytes > bytes_.size()) refuse_range(offset, bytes);
    Cell& cell = cells_[offset >> cell_bits_];
    if (cell.forbids(access)) refuse_access(offset, access);
    if (access == Access::kWrite) cell.written_before_fence = next_fence_;
    return &bytes_[offset];
  }

  // Until `release`, nothing may write these bytes, nor read them if they are being written. Work that the hardware
  // keeps behind all work of the queue `follows` is exempt from that queue's holds.
  std::byte* hold(uint32_t offset, uint32_t bytes, Access access, Holder holder, const WorkQueue* follows);
  void release(uint32_t offset, uint32_t bytes, Access access);
  void require_no_holds(uint32_t offset, uint32_t bytes, const char* event) const;
  void require_no_holds(const char* event) const { require_no_holds(0, bytes_.size(), event); }

  // TMA and the tensor cores see ordinary writes only after a proxy fence.
  void fence() { ++next_fence_; }
  void require_fence(uint32_t offset, uint32_t bytes) const;

 private:
  struct Cell {
    Holder holder;  // the latest writer, or else reader
    uint32_t written_before_fence = 0;
    uint16_t readers = 0;
    uint16_t writers = 0;
    bool has_one_queue = true;

    bool forbids(Access access) const { return writers != 0 || (access == Access::kWrite && readers != 0); }
  };

  uint32_t end_cell(uint32_t offset, uint32_t bytes) const { return ((offset + bytes - 1) >> cell_bits_) + 1; }
  [[noreturn]] void refuse_range(uint32_t offset, uint32_t bytes) const;
  [[noreturn]] void refuse_access(uint32_t offset, Access access) const;
  [[noreturn]] void refuse_event(uint32_t offset, const char* event) const;

  const char* name_;
  uint32_t start_;
  int cell_bits_;
  std::vector<std::byte> bytes_;
  std::vector<Cell> cells_;
  uint32_t next_fence_ = 1;
};

}  // namespace ptxsim
