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

  static HEEDFUL_DEVICE ItemState& of(const Parameters& parameters) {
    return *reinterpret_cast<ItemState*>(&arch::dynamic_shared<uint8_t>() + parameters.state_offset);
  }

  HEEDFUL_DEVICE uint8_t* scales() { return reinterpret_cast<uint8_t*>(this) + kStateBytes; }
};
static_assert(sizeof(ItemState) <= kStateBytes);

}  // namespace heedful::sparse
