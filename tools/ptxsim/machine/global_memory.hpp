// Global memory is the host's own, so a kernel may touch only what has been mapped.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ptxsim/fault.hpp"

namespace ptxsim {

class GlobalMemory {
 public:
  void map(const void* start, size_t bytes) { ranges_.push_back({std::bit_cast<uint64_t>(start), bytes}); }

  void unmap(const void* start, size_t bytes) {
    const auto range = std::find(ranges_.begin(), ranges_.end(), Range{std::bit_cast<uint64_t>(start), bytes});
    if (range != ranges_.end()) ranges_.erase(range);
    latest_ = {};
  }

  std::byte* at(uint64_t address, uint64_t bytes) {
    if (!latest_.holds(address, bytes)) latest_ = find(address, bytes);
    return std::bit_cast<std::byte*>(address);
  }

 private:
  struct Range {
    uint64_t start = 0;
    uint64_t size = 0;

    bool holds(uint64_t address, uint64_t bytes) const { return bytes <= size && address - start <= size - bytes; }
    bool operator==(const Range&) const = default;
  };

  Range find(uint64_t address, uint64_t bytes) const {
    for (const Range& range : ranges_) {
      if (range.holds(address, bytes)) return range;
    }
    refuse(address, bytes);
  }

  [[noreturn]] void refuse(uint64_t address, uint64_t bytes) const {
    const auto distance = [&](const Range& range) {
      return std::min(range.start - address, address + bytes - range.start - range.size);
    };
    Range nearest;
    for (const Range& range : ranges_) nearest = distance(range) < distance(nearest) ? range : nearest;
    fail("out of bounds: ", bytes, " bytes of global memory at ", Hex{address}, ", which is byte ",
         static_cast<int64_t>(address - nearest.start), " of the nearest buffer, of ", nearest.size);
  }

  std::vector<Range> ranges_;
  Range latest_;
};

}  // namespace ptxsim
