// The order in which the prefill kernel takes blocks of queries.
//
// The blocks of one head group of one sequence share K and V. Head groups therefore run in sections, each small enough
// for its K and V to stay in L2. Within a section the last blocks, which see the most keys, go first.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace heedful::plan {

struct BlockPlace {
  int32_t head_group;
  int32_t block;
};

struct BlockOrder {
  int32_t head_groups_per_kv_head = 1;
  // With two blocks per CTA, longest-first order lets the CTAs finish together, and at 128 rows of dim 128 a section
  // reads 17 MB of K and V. Where all blocks cost the same, a value of 1 keeps each KV head's blocks together.
  int32_t blocks_per_section = 1;

  HEEDFUL_RULE BlockPlace place(int32_t index, int32_t head_groups, int32_t blocks) const {
    const int32_t section_head_groups =
        core::round_up(core::ceil_div(blocks_per_section, blocks), head_groups_per_kv_head);
    // The one short section goes first, so that the last section is full.
    const int32_t short_head_groups = head_groups % section_head_groups;
    int32_t first_head_group = 0;
    int32_t width = short_head_groups;
    if (index >= short_head_groups * blocks) {
      first_head_group =
          short_head_groups + ((index / blocks - short_head_groups) / section_head_groups * section_head_groups);
      width = section_head_groups;
    }
    const int32_t in_section = index - (first_head_group * blocks);
    return {first_head_group + (in_section % width), blocks - 1 - (in_section / width)};
  }
};

}  // namespace heedful::plan
