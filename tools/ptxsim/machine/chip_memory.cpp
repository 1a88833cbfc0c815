#include "ptxsim/machine/chip_memory.hpp"

#include <bit>

#include "ptxsim/fault.hpp"
#include "ptxsim/machine/work.hpp"

namespace ptxsim {

ChipMemory::ChipMemory(const char* name, uint32_t start, uint32_t end, uint32_t cell_bytes)
    : name_(name),
      start_(start),
      cell_bits_(std::countr_zero(cell_bytes)),
      bytes_(end, kPoison),
      cells_(end_cell(0, end)) {}

std::byte* ChipMemory::hold(uint32_t offset, uint32_t bytes, Access access, Holder holder, const WorkQueue* follows) {
  if (offset < start_ || uint64_t{offset} + bytes > bytes_.size()) refuse_range(offset, bytes);
  for (uint32_t index = offset >> cell_bits_, end = end_cell(offset, bytes); index < end; ++index) {
    Cell& cell = cells_[index];
    if (cell.forbids(access) && (!cell.has_one_queue || cell.holder.queue != follows))
      refuse_access(index << cell_bits_, access);
    cell.has_one_queue = !cell.forbids(Access::kWrite) || (cell.has_one_queue && cell.holder.queue == holder.queue);
    if (access == Access::kWrite || cell.writers == 0) cell.holder = holder;
    if (access == Access::kWrite) cell.written_before_fence = 0;
    ++(access == Access::kWrite ? cell.writers : cell.readers);
  }
  return &bytes_[offset];
}

void ChipMemory::release(uint32_t offset, uint32_t bytes, Access access) {
  for (uint32_t index = offset >> cell_bits_, end = end_cell(offset, bytes); index < end; ++index)
    --(access == Access::kWrite ? cells_[index].writers : cells_[index].readers);
}

void ChipMemory::require_no_holds(uint32_t offset, uint32_t bytes, const char* event) const {
  for (uint32_t index = offset >> cell_bits_, end = end_cell(offset, bytes); index < end; ++index) {
    if (cells_[index].forbids(Access::kWrite)) refuse_event(index << cell_bits_, event);
  }
}

void ChipMemory::require_fence(uint32_t offset, uint32_t bytes) const {
  for (uint32_t index = offset >> cell_bits_, end = end_cell(offset, bytes); index < end; ++index) {
    if (cells_[index].written_before_fence != next_fence_) continue;
    fail("missing fence: no fence.proxy.async has followed the write to ", name_, " at ", Hex{index << cell_bits_});
  }
}

void ChipMemory::refuse_range(uint32_t offset, uint32_t bytes) const {
  fail("out of bounds: ", bytes, " bytes of ", name_, " at ", Hex{offset}, "; the CTA's runs from ", Hex{start_},
       " to ", Hex{bytes_.size()});
}

void ChipMemory::refuse_access(uint32_t offset, Access access) const {
  refuse_event(offset, access == Access::kRead ? "read too early" : "reused too early");
}

void ChipMemory::refuse_event(uint32_t offset, const char* event) const {
  const Cell& cell = cells_[offset >> cell_bits_];
  fail(event, ": ", name_, " at ", Hex{offset}, " is still being ", cell.writers != 0 ? "written" : "read", " for ",
       cell.holder.queue->describe(cell.holder.instruction));
}

}  // namespace ptxsim
