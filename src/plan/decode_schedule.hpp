// The host's side of plan/stream_k.hpp: it chooses the head groups, CTAs and split mode, and sizes the partials.
#pragma once

#include <cstddef>

#include "plan/stream_k.hpp"

namespace heedful::plan {

// What the schedule must know about a kernel.
struct DecodeKernel {
  int32_t rows;       // rows per item
  int32_t max_heads;  // the most heads that an item may pack
  int32_t tile_keys;
  int32_t tile_bytes;
  int32_t unsplit_tiles;  // up to this many tiles, splitting costs more than it saves
  int32_t partial_channels;
  bool limits_splits;  // whether to make only as many splits as repay their combine
  bool fp16_partials = false;
  int32_t log_kv_heads = 0;    // log2 of an item's KV heads; with several, it has all their query heads
  float partial_tiles = 0.0F;  // a partial's cost in tiles; 0 means the cost of reading its bytes
};

// The workspace that a call's partials need. It is also enough for fewer or shorter sequences.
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

// The schedule for prefill: no block is split, and unless `max_ctas` limits them, each gets a CTA of its own.
DecodeSchedule schedule_whole_blocks(const core::Problem& problem, const DecodeKernel& kernel, DecodedLengths decoded,
                                     int32_t max_ctas);

}  // namespace heedful::plan
