// The host's share of plan/stream_k.hpp: columns, workers, the kind of splitting, and room for the parts.
#pragma once

#include <cstddef>

#include "plan/stream_k.hpp"

namespace heedful::plan {

// What the cut must know of a kernel.
struct DecodeKernel {
  int32_t rows;       // of an item
  int32_t max_heads;  // among those rows
  int32_t tile_keys;
  int32_t tile_bytes;
  int32_t unsplit_tiles;  // so few are quicker whole than merged
  int32_t partial_channels;
  bool limits_splits;  // to as many as are worth their merge
  bool fp16_partials = false;
  int32_t log_kv_heads = 0;    // of an item, which then has all their heads
  float partial_tiles = 0.0F;  // what a part costs, if not as much as reading its bytes
};

// These are also enough for fewer or shorter sequences.
struct PartialSpace {
  int32_t split_groups = 0;  // 0 when nothing is ever split
  int32_t count = 0;
  size_t partial_bytes = 0;

  size_t bytes() const { return count * partial_bytes; }
};

struct DecodeLayout {
  DecodeSchedule schedule;
  PartialSpace partials;
};

DecodeLayout lay_out_decode(const core::Problem& problem, const DecodeKernel& kernel, DecodedLengths decoded,
                            int32_t ctas);

// For prompts: no block is split, and unless `max_ctas` limits them, each gets a worker of its own.
DecodeSchedule schedule_whole_blocks(const core::Problem& problem, const DecodeKernel& kernel, DecodedLengths decoded,
                                     int32_t max_ctas);

}  // namespace heedful::plan
