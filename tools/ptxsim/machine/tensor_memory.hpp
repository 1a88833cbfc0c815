// Blackwell's tensor memory: 512 columns of 128 lanes of a word.
#pragma once

#include <bitset>
#include <optional>

#include "ptxsim/fault.hpp"
#include "ptxsim/machine/work.hpp"

namespace ptxsim {

class TensorMemory {
 public:
  static constexpr uint32_t kColumns = 512;
  static constexpr uint32_t kRows = 128;  // the ISA's lanes

  struct Address {
    explicit Address(uint64_t bits) : row(static_cast<uint32_t>(bits) >> 16U), column(bits & 0xFFFFU) {}

    uint32_t row;
    uint32_t column;
  };

  // Returns the first column, or nothing if there is no room now.
  std::optional<uint32_t> allocate(uint32_t count) {
    if (count < kLanes || count > kColumns || !std::has_single_bit(count))
      fail("bad operand: ", count, " columns of tensor memory; expected a power of two from 32 to 512");
    if (!may_allocate) fail("bad operand: the CTA has given up its permit to allocate tensor memory");
    if (!memory_) memory_.emplace("tensor memory", 0, kColumns * kColumnBytes, sizeof(Words));
    for (uint32_t first = 0; first < kColumns; first += count) {
      if ((allocated_ & columns(first, count)).any()) continue;
      allocated_ |= columns(first, count);
      return first;
    }
    return std::nullopt;
  }

  void free(uint32_t first, uint32_t count) {
    memory_of(first, count).require_no_holds(first * kColumnBytes, count * kColumnBytes, "freed too early");
    allocated_ &= ~columns(first, count);
  }

  size_t allocated_columns() const { return allocated_.count(); }

  // Columns lie one after another, so that a warp's rows of one are as a register.
  std::byte* hold(Work& work, uint32_t column, uint32_t count, Access access, const WorkQueue* follows) {
    return work.hold(memory_of(column, count), column * kColumnBytes, count * kColumnBytes, access, follows);
  }
  std::byte* hold_rows(Work& work, uint32_t column, uint32_t first_row, Access access, const WorkQueue* follows) {
    const auto offset = static_cast<uint32_t>(((size_t{column} * kRows) + first_row) * sizeof(uint32_t));
    return work.hold(memory_of(column, 1), offset, sizeof(Words), access, follows);
  }

  bool may_allocate = true;

 private:
  using Columns = std::bitset<kColumns>;
  static constexpr uint32_t kColumnBytes = kRows * sizeof(uint32_t);

  static Columns columns(uint32_t first, uint32_t count) { return ~Columns() >> (kColumns - count) << first; }

  ChipMemory& memory_of(uint32_t first, uint32_t count) {
    if (!memory_ || uint64_t{first} + count > kColumns || (columns(first, count) & ~allocated_).any())
      fail("out of bounds: columns ", first, " to ", first + count - 1, " of tensor memory are not all allocated");
    return *memory_;
  }

  std::optional<ChipMemory> memory_;
  Columns allocated_;
};

}  // namespace ptxsim
