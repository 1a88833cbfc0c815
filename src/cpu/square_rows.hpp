// What a block mask does to some rows of a sequence. It is searched where it lies, so it takes no memory and is exact
// at any length. Nothing here is inline, so that no kernel compiles it for its own instruction set.
#pragma once

#include <cstdint>

#include "core/sparsity.hpp"

namespace heedful::cpu {

// The rows of squares that some adjacent queries lie in, for some adjacent heads.
struct SquareRows {
  const core::BlockMask* mask = nullptr;  // The functions need one.
  int32_t sequence = 0;
  int32_t first_head = 0;
  int32_t heads = 0;
  int32_t first_query = 0;
  int32_t last_query = 0;

  // The part of `keys` in the first square that some row lists. If there is none, it is empty and lies at their end.
  core::KeyRange first_shown(core::KeyRange keys) const;
  // Whether every row sees all of `keys`.
  bool are_full(core::KeyRange keys) const;
  // For the first head and query: a bit for each key, in the words that hold `keys`.
  void write_words(core::KeyRange keys, uint32_t* words) const;
};

// The first fault in the rows that a sequence's queries lie in.
core::Fault check_squares(const core::BlockMask& mask, int32_t sequence, int32_t heads, int32_t len_q);

}  // namespace heedful::cpu
