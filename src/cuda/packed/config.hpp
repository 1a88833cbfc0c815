// What the host and the FP16-sums kernel (kernel.cuh) agree on: its compile-time shape and its parameters.
#pragma once

#include <array>
#include <cstdint>

#include "core/packed.hpp"
#include "plan/item_order.hpp"
#include "plan/planned_sequence.hpp"

namespace heedful::packed {

// An item is one block of 128 queries of one head; there is no GQA packing.
inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * 32;
inline constexpr int kMTiles = core::kBlockFragments / kWarps;  // per warp; they share each load of K and V
inline constexpr int kResidentCtas = 2;

struct Config {
  int width;
  // A plain kernel takes only the causal and window rules, a mask that is the same for all queries, and a positive
  // scale. Its scores stay FP16 until their exponential, which leaves registers for more keys.
  bool general;

  // A step is the 16 channels of one fragment (core/packed.hpp).
  HEEDFUL_RULE constexpr int steps() const { return width / core::kFragmentSide; }
};

inline constexpr auto kConfigs = std::to_array<Config>({{64, false}, {64, true}, {128, false}, {128, true}});

constexpr size_t config_index(int width, bool general) {
  size_t index = 0;
  while (kConfigs.at(index).width != width || kConfigs.at(index).general != general) ++index;
  return index;
}

// Where each sequence's blocks lie in a packed tensor. In a batch, each sequence has its own outer index. Varlen
// sequences share one, and each adds a gap of one block, so no sequence has to know another's length.
struct BlockMap {
  core::Vector<int32_t> offsets;

  // Returns the blocks in each outer index, which holds at most `tokens`.
  int64_t blocks(int32_t batch, int32_t tokens) const {
    return offsets ? int64_t{tokens / core::kBlockTokens} + batch + 1 : core::ceil_div(tokens, core::kBlockTokens);
  }
  HEEDFUL_RULE int32_t outer(int32_t sequence) const { return offsets ? 0 : sequence; }
  HEEDFUL_RULE int32_t first_block(int32_t sequence) const {
    return offsets ? (offsets[sequence] / core::kBlockTokens) + sequence : 0;
  }

  // Returns a block's sequence, or `batch` for the blocks after the last. The offsets must be valid.
  HEEDFUL_RULE int32_t sequence_of(int32_t batch, int32_t outer, int32_t block) const {
    return offsets ? core::last_at_most(batch, block, [&](int32_t sequence) { return first_block(sequence); }) : outer;
  }
};

// A piece is what a CTA takes: all, half or a quarter of an item's rows, launched in that order. With fewer rows, the
// warps divide the keys as well.
struct Pieces {
  int32_t wholes = 0;
  int32_t halves = 0;
  int32_t quarters = 0;

  HEEDFUL_RULE uint32_t count() const { return static_cast<uint32_t>(wholes) + halves + quarters; }
};

struct Parameters {
  core::PackedOperands operands;
  int32_t query_blocks;  // per outer index and head; Q may have room for more
  int32_t items;
  Pieces pieces;
  plan::ItemOrder order;
  bool output_in_chunks;
  const plan::PlannedSequence* plan;  // may be null; only compared with the lengths
  core::Fault* errors;
  core::Problem problem;
};

struct Launch {
  size_t config;  // an index in kConfigs
  uint32_t ctas;
  Parameters parameters;
};

}  // namespace heedful::packed
