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

enum class SplitMode : uint8_t {
  kStreamK,  // a quantum is about a key tile, and parts end wherever stretches do
  kFixed,    // in these three a quantum is a part, so a sequence is cut the same way among any neighbours
  kPerSequence,
  kByLength,
};

struct DecodeSchedule {
  core::GqaPacking packing;  // of one block
  int32_t head_groups = 0;
  int32_t head_groups_per_kv_head = 1;
  int32_t log_kv_heads = 0;  // a column has 2 to this power of KV heads; more than one only with lone queries
  int32_t unit_shift = 0;    // when balanced, a quantum is 2 to this power of tiles, so that a column has under 2^30
  DecodedLengths decoded;
  SplitMode split_mode = SplitMode::kStreamK;
  int32_t max_splits = 1;       // unless balanced
  int32_t ranges = 1;           // of one column
  int32_t head_group_ctas = 1;  // for each stretch; they take the columns in turn
  int32_t starting_units = 1;   // what starting and ending an item costs
  int32_t even_splits = 1;      // a power of two that divides a long block's quanta, so that equal ones are cut alike
  int32_t known_units = 0;      // of each sequence, where the host knows that; the stretches then have `known_length`
  int32_t known_length = 0;
  int32_t partial_rows = 0;  // of a part in the workspace
  int32_t row_floats = 0;
  float partial_tiles = 0.0F;  // a part costs as much as this many tiles
  bool limits_splits = true;

  // For each worker.
  bool has_at_most_two_splits() const { return split_mode == SplitMode::kStreamK && head_group_ctas == head_groups; }
};

inline constexpr int32_t kSplitKeys = 1024;  // for kByLength

struct SequenceWork {
  core::Sequence sequence;
  int32_t blocks = 0;  // 0 if it has no rows, or is the prefill kernel's
  int32_t units = 0;   // of each block

  HEEDFUL_RULE int32_t total() const { return blocks * units; }
};

// `planned_len_q` is the sequence's length in a plan, if there is one: the prefill kernel goes by that too.
HEEDFUL_RULE SequenceWork measure_work(const core::Problem& problem, const DecodeSchedule& schedule, int32_t tile_keys,
                                       int32_t index, core::Sequence sequence, int32_t planned_len_q) {
  int32_t splits = schedule.max_splits;
  if (schedule.split_mode == SplitMode::kPerSequence && !sequence.fault && sequence.len_q > 0) {
    splits = problem.scheduling.splits_per_sequence[index];
    if (splits < 1) sequence.fault = {core::FaultKind::kSplits, index, splits, core::kMaxTokens};
  }
  if (sequence.fault) sequence.len_q = 0;
  const int32_t keys = core::with_simplified(problem.rules, [&](const core::MaskRules& rules) {
    const core::VisibleKeys reach = core::sequence_keys(rules, sequence.len_q, sequence.len_k);
    return reach.sinks.size() + reach.window.size();
  });
  const int32_t tiles = core::ceil_div(keys, tile_keys);
  if (schedule.split_mode == SplitMode::kByLength) splits = core::ceil_div(keys, kSplitKeys);

  SequenceWork work{sequence};
  if (sequence.rows.count > 0 && schedule.decoded.contains(planned_len_q)) {
    work.blocks =
        sequence.len_q <= schedule.packing.queries ? 1 : core::ceil_div(sequence.len_q, schedule.packing.queries);
  }
  work.units = core::clamp(core::min(splits, tiles), 1, schedule.max_splits);
  if (schedule.split_mode == SplitMode::kStreamK) {
    work.units = (tiles >> schedule.unit_shift) + schedule.starting_units;
    if (work.units > 2 * schedule.even_splits) work.units += -work.units & (schedule.even_splits - 1);
  }
  return work;
}

// Stretches stop shrinking where merging a block's parts would take longer than reading one.
HEEDFUL_RULE int32_t min_range_length(const DecodeSchedule& schedule, int32_t units) {
  return static_cast<int32_t>(sqrtf(static_cast<float>(units) * schedule.partial_tiles));
}

// `longest` is the quanta of a sequence, and `all_alike` says that each has so many.
HEEDFUL_RULE int32_t range_length(const DecodeSchedule& schedule, int32_t total, int32_t longest, bool all_alike) {
  int32_t length = core::ceil_div(total, schedule.ranges);
  if (schedule.split_mode != SplitMode::kStreamK) return length;
  const int32_t lower = min_range_length(schedule, longest);
  if (schedule.limits_splits) length = core::max(length, lower);
  // A cut starts an item more, and has two parts written and read. Equal sequences may do better if no stretch
  // runs on from the middle of one into the next. A few idle workers cost nothing: memory or power is the limit.
  const int32_t even = all_alike ? longest : 0;
  const int32_t piece =
      (even & (schedule.even_splits - 1)) == 0 ? even >> core::count_ones(schedule.even_splits - 1) : even;
  if (piece == 0 || piece / 2 > length) return length;
  const int32_t aligned = core::round_up(length, piece);
  const int32_t cost = aligned - length - schedule.starting_units - (length / 32);
  return static_cast<float>(cost) <= 4.0F * schedule.partial_tiles ? aligned : length;
}

// The first of a block's tiles that falls to a quantum. Rounding does no harm, since this never falls as they go on.
HEEDFUL_RULE int32_t first_tile_of(int32_t unit, int32_t units, int32_t tiles) {
  const float slice = (static_cast<float>(unit) * (static_cast<float>(tiles) / static_cast<float>(units))) + 0.5F;
  return unit == units ? tiles : core::min(static_cast<int32_t>(slice), tiles);
}

// Some quanta of one block.
struct Split {
  int32_t block_start;  // in its column
  int32_t first;
  int32_t count;
  int32_t units;  // of the block

  HEEDFUL_RULE bool is_whole() const { return count == units; }
};

// A row of a part is a line of L2 for its state, then its weighted sums of V, not yet divided: FP32, or FP16 in a
// narrow part. Both are written in whole sectors, since L2 would fetch the rest of one from DRAM.
inline constexpr int32_t kSectorFloats = 8;
inline constexpr int32_t kLineFloats = 32;
HEEDFUL_RULE constexpr int32_t partial_row_floats(int32_t channels) {
  return kLineFloats + core::round_up(channels, kLineFloats);
}

// Where the parts of a split block meet in the workspace.
struct SplitGroup {
  int32_t splits;
  int32_t own;      // which of them this is
  int32_t counter;  // of finished parts
  int32_t first_partial;
  int32_t later_partials;

  HEEDFUL_RULE int32_t partial(int32_t split) const { return split == 0 ? first_partial : later_partials + split; }
};

// When balanced, a stretch has at most two parts: one that continues a block, and one that begins a block. Otherwise
// every quantum has its slot.
HEEDFUL_RULE SplitGroup find_split_group(const DecodeSchedule& schedule, const Split& split, int32_t head_group,
                                         int32_t total, int32_t length) {
  if (schedule.split_mode != SplitMode::kStreamK) {
    const int32_t first = (head_group * total) + split.block_start;
    return {split.units, split.first, first, first, first};
  }
  const auto range_of = [&](int32_t unit) { return (split.block_start + unit) / length; };
  const int32_t first = range_of(0);
  const int32_t counter = (head_group * schedule.ranges) + first;
  return {range_of(split.units - 1) - first + 1, range_of(split.first) - first, counter,
          (schedule.head_groups * schedule.ranges) + counter, counter};
}

}  // namespace heedful::plan
