// What the sparse kernel's threads know of their item. It lies in shared memory, since the main loop has no registers
// for it.
#pragma once

#include "cuda/common/visited_tiles.cuh"
#include "cuda/sparse/config.hpp"
#include "cuda/sparse/listed_keys.cuh"

namespace heedful::sparse {

struct ItemState {
  core::WorkItem pass;
  core::WorkItem item;  // as it was scheduled
  union {
    gpu::ItemSquares squares;
    ListedPass listed;
  };

  template <Config kConfig>
  static HEEDFUL_DEVICE ItemState& of(const Parameters& parameters) {
    constexpr int kInHeader = decode::kHeaderBytes - kStateBytes;
    static_assert(!kConfig.is_mla() || kConfig.notes_end() <= kInHeader);
    const int offset = kConfig.is_mla() ? kInHeader : parameters.tail_offset;
    return *reinterpret_cast<ItemState*>(&arch::dynamic_shared<uint8_t>() + offset);
  }
};
static_assert(sizeof(ItemState) <= kStateBytes);

}  // namespace heedful::sparse
