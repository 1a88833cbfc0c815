// The order in which the prefill kernel takes blocks of queries.
//
// A column is one pack of heads of one sequence, and its blocks share K and V. Columns go in groups small enough for
// their K and V to stay in L2, and within a group the last blocks, which see the most keys, go first.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace heedful::plan {

struct BlockPlace {
  int32_t column;
  int32_t block;
};

struct BlockOrder {
  int32_t columns_per_kv_head = 1;
  // Two blocks per worker let longest-first end level, and at 128 rows of dim 128 they read 17 MB of K and V.
  // Where all blocks cost the same, 1 keeps each KV head's blocks together.
  int32_t blocks_per_group = 1;

  HEEDFUL_RULE BlockPlace place(int32_t index, int32_t columns, int32_t blocks) const {
    const int32_t group_columns = core::round_up(core::ceil_div(blocks_per_group, blocks), columns_per_kv_head);
    // The group that is short goes first, so that the last is whole.
    const int32_t short_columns = columns % group_columns;
    int32_t first_column = 0;
    int32_t width = short_columns;
    if (index >= short_columns * blocks) {
      first_column = short_columns + ((index / blocks - short_columns) / group_columns * group_columns);
      width = group_columns;
    }
    const int32_t in_group = index - (first_column * blocks);
    return {first_column + (in_group % width), blocks - 1 - (in_group / width)};
  }
};

}  // namespace heedful::plan
