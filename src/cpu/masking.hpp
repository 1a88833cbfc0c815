// What a mask, a bias and a block mask together do to the keys of some rows.
#pragma once

#include <cstdint>

#include "cpu/mask_summary.hpp"
#include "cpu/square_rows.hpp"

namespace heedful::cpu {

struct Masking {
  MaskSummary spans;
  SquareRows squares;

  // The first of `keys` that the block mask may show, or else their end.
  HEEDFUL_RULE int32_t skip_squares(core::KeyRange keys) const {
    return squares.mask == nullptr ? keys.begin : squares.first_shown(keys).begin;
  }

  // How many of `keys` lie in spans and squares that some row may see.
  HEEDFUL_RULE int32_t count_shown(core::KeyRange keys) const {
    if (squares.mask == nullptr) return spans.count_shown(keys);
    int32_t count = 0;
    while (keys.size() > 0) {
      const core::KeyRange square = squares.first_shown(keys);
      count += spans.count_shown(square);
      keys.begin = square.end;
    }
    return count;
  }

  // A run of a tile's `keys` whose scores stay as they are in every row.
  HEEDFUL_RULE core::KeyRange unaltered(core::KeyRange keys) const {
    return squares.mask == nullptr || squares.are_full(keys) ? spans.unaltered(keys) : core::KeyRange{};
  }
};

}  // namespace heedful::cpu
