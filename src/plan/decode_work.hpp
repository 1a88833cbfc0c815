// How a decode kernel's work is measured and shared out.
//
// A column is a pack of heads. In each, the sequences' blocks of queries lie end to end, each some quanta long, and
// every worker takes an equal stretch. All columns are cut alike, so workers read the heads of a token at about the
// same time. A block that is cut leaves parts in the workspace, which are merged in a fixed order.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/work_item.hpp"
#include "plan/planned_sequence.hpp"

namespace heedful::plan {

enum class Splitting : uint8_t {
  kBalanced,  // a quantum is about a key tile, and parts end wherever stretches do
  kFixed,     // in these three a quantum is a part, so a sequence is cut the same way among any neighbours
  kPerSequence,
  kByLength,
};

struct DecodeCut {
  core::RowPacking packing;  // of one block
  int32_t columns = 0;
  int32_t columns_per_kv_head = 1;
  int32_t log_kv_heads = 0;   // a column has 2 to this power of KV heads; more than one only with lone queries
  int32_t quantum_shift = 0;  // when balanced, a quantum is 2 to this power of tiles, so that a column has under 2^30
  DecodedLengths decoded;
  Splitting splitting = Splitting::kBalanced;
  int32_t most_parts = 1;       // unless balanced
  int32_t stretches = 1;        // of one column
  int32_t column_workers = 1;   // for each stretch; they take the columns in turn
  int32_t starting_quanta = 1;  // what starting and ending an item costs
  int32_t even_parts = 1;       // a power of two that divides a long block's quanta, so that equal ones are cut alike
  int32_t known_quanta = 0;     // of each sequence, where the host knows that; the stretches then have `known_length`
  int32_t known_length = 0;
  int32_t slot_rows = 0;  // of a part in the workspace
  int32_t row_floats = 0;
  float part_tiles = 0.0F;  // a part costs as much as this many tiles
  bool limits_parts = true;

  // For each worker.
  bool has_two_parts_at_most() const { return splitting == Splitting::kBalanced && column_workers == columns; }
};

inline constexpr int32_t kPartKeys = 1024;  // for kByLength

struct SequenceWork {
  core::Sequence sequence;
  int32_t blocks = 0;  // 0 if it has no rows, or is the prefill kernel's
  int32_t quanta = 0;  // of each block

  HEEDFUL_RULE int32_t total() const { return blocks * quanta; }
};

// `planned_len_q` is the sequence's length in a plan, if there is one: the prefill kernel goes by that too.
HEEDFUL_RULE SequenceWork measure_work(const core::Problem& problem, const DecodeCut& cut, int32_t tile_keys,
                                       int32_t index, core::Sequence sequence, int32_t planned_len_q) {
  int32_t parts = cut.most_parts;
  if (cut.splitting == Splitting::kPerSequence && !sequence.fault && sequence.len_q > 0) {
    parts = problem.scheduling.splits_per_sequence[index];
    if (parts < 1) sequence.fault = {core::FaultKind::kSplits, index, parts, core::kMaxTokens};
  }
  if (sequence.fault) sequence.len_q = 0;
  const int32_t keys = core::with_simplified(problem.rules, [&](const core::MaskRules& rules) {
    const core::VisibleKeys reach = core::sequence_keys(rules, sequence.len_q, sequence.len_k);
    return reach.sinks.size() + reach.window.size();
  });
  const int32_t tiles = core::ceil_div(keys, tile_keys);
  if (cut.splitting == Splitting::kByLength) parts = core::ceil_div(keys, kPartKeys);

  SequenceWork work{sequence};
  if (sequence.rows.count > 0 && cut.decoded.contains(planned_len_q)) {
    work.blocks = sequence.len_q <= cut.packing.queries ? 1 : core::ceil_div(sequence.len_q, cut.packing.queries);
  }
  work.quanta = core::clamp(core::min(parts, tiles), 1, cut.most_parts);
  if (cut.splitting == Splitting::kBalanced) {
    work.quanta = (tiles >> cut.quantum_shift) + cut.starting_quanta;
    if (work.quanta > 2 * cut.even_parts) work.quanta += -work.quanta & (cut.even_parts - 1);
  }
  return work;
}

// Stretches stop shrinking where merging a block's parts would take longer than reading one.
HEEDFUL_RULE int32_t least_stretch_length(const DecodeCut& cut, int32_t quanta) {
  return static_cast<int32_t>(sqrtf(static_cast<float>(quanta) * cut.part_tiles));
}

// `longest` is the quanta of a sequence, and `all_alike` says that each has so many.
HEEDFUL_RULE int32_t stretch_length(const DecodeCut& cut, int32_t total, int32_t longest, bool all_alike) {
  int32_t length = core::ceil_div(total, cut.stretches);
  if (cut.splitting != Splitting::kBalanced) return length;
  const int32_t least = least_stretch_length(cut, longest);
  if (cut.limits_parts) length = core::max(length, least);
  // A cut starts an item more, and has two parts written and read. Equal sequences may do better if no stretch
  // runs on from the middle of one into the next. A few idle workers cost nothing: memory or power is the limit.
  const int32_t even = all_alike ? longest : 0;
  const int32_t piece = (even & (cut.even_parts - 1)) == 0 ? even >> core::count_ones(cut.even_parts - 1) : even;
  if (piece == 0 || piece / 2 > length) return length;
  const int32_t aligned = core::round_up(length, piece);
  const int32_t cost = aligned - length - cut.starting_quanta - (length / 32);
  return static_cast<float>(cost) <= 4.0F * cut.part_tiles ? aligned : length;
}

// The first of a block's tiles that falls to a quantum. Rounding does no harm, since this never falls as they go on.
HEEDFUL_RULE int32_t first_tile_of(int32_t quantum, int32_t quanta, int32_t tiles) {
  const float share = (static_cast<float>(quantum) * (static_cast<float>(tiles) / static_cast<float>(quanta))) + 0.5F;
  return quantum == quanta ? tiles : core::min(static_cast<int32_t>(share), tiles);
}

// Some quanta of one block.
struct Part {
  int32_t block_start;  // in its column
  int32_t first;
  int32_t count;
  int32_t quanta;  // of the block

  HEEDFUL_RULE bool is_whole() const { return count == quanta; }
};

// A row of a part is a line of L2 for its state, then its weighted sums of V, not yet divided: FP32, or FP16 in a
// narrow part. Both are written in whole sectors, since L2 would fetch the rest of one from DRAM.
inline constexpr int32_t kSectorFloats = 8;
inline constexpr int32_t kLineFloats = 32;
HEEDFUL_RULE constexpr int32_t part_row_floats(int32_t channels) {
  return kLineFloats + core::round_up(channels, kLineFloats);
}

// Where the parts of a split block meet in the workspace.
struct Meeting {
  int32_t parts;
  int32_t own;      // which of them this is
  int32_t counter;  // of finished parts
  int32_t first_slot;
  int32_t later_slots;

  HEEDFUL_RULE int32_t slot(int32_t part) const { return part == 0 ? first_slot : later_slots + part; }
};

// When balanced, a stretch has at most two parts: one that continues a block, and one that begins a block. Otherwise
// every quantum has its slot.
HEEDFUL_RULE Meeting find_meeting(const DecodeCut& cut, const Part& part, int32_t column, int32_t total,
                                  int32_t length) {
  if (cut.splitting != Splitting::kBalanced) {
    const int32_t first = (column * total) + part.block_start;
    return {part.quanta, part.first, first, first, first};
  }
  const auto stretch_of = [&](int32_t quantum) { return (part.block_start + quantum) / length; };
  const int32_t first = stretch_of(0);
  const int32_t counter = (column * cut.stretches) + first;
  return {stretch_of(part.quanta - 1) - first + 1, stretch_of(part.first) - first, counter,
          (cut.columns * cut.stretches) + counter, counter};
}

}  // namespace heedful::plan
