// The host's share of plan/decode_work.hpp: columns, workers, the kind of splitting, and room for the parts.
#pragma once

#include <cstddef>

#include "plan/decode_work.hpp"

namespace heedful::plan {

// What the cut must know of a kernel.
struct DecodeKernel {
  int32_t rows;        // of an item
  int32_t most_heads;  // among those rows
  int32_t tile_keys;
  int32_t tile_bytes;
  int32_t unsplit_tiles;  // so few are quicker whole than merged
  int32_t part_channels;
  bool limits_parts;  // to as many as are worth their merge
  bool narrow_parts = false;
  int32_t log_kv_heads = 0;  // of an item, which then has all their heads
  float part_tiles = 0.0F;   // what a part costs, if not as much as reading its bytes
};

// These are also enough for fewer or shorter sequences.
struct PartSpace {
  int32_t meetings = 0;  // 0 when nothing is ever split
  int32_t slots = 0;
  size_t slot_bytes = 0;

  size_t bytes() const { return slots * slot_bytes; }
};

struct DecodeLayout {
  DecodeCut cut;
  PartSpace parts;
};

DecodeLayout lay_out_decode(const core::Problem& problem, const DecodeKernel& kernel, DecodedLengths decoded,
                            int32_t workers);

// For prompts: no block is split, and unless `most_workers` limits them, each gets a worker of its own.
DecodeCut cut_into_blocks(const core::Problem& problem, const DecodeKernel& kernel, DecodedLengths decoded,
                          int32_t most_workers);

}  // namespace heedful::plan
