// Stream-K scheduling for the decode kernels: how their work is measured, and divided among CTAs.
//
// A head group is the heads whose rows share an item. For each head group, the blocks of queries of all sequences lie
// end to end, each some *units* of work long, and every CTA takes an equal *range* of those units. All head groups are
// divided alike, so CTAs read the heads of a token at about the same time.
//
// A block that spans several ranges is split (split-KV). Each split leaves a *partial* in the workspace, which holds
// its rows' softmax states and accumulators. A block's partials are combined in a fixed order.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/work_item.hpp"
#include "plan/planned_sequence.hpp"

namespace heedful::plan {

// In every mode but kStreamK a unit is one split, so a sequence is split the same way whatever else is in the batch.
enum class SplitMode : uint8_t {
  kStreamK,      // a unit is about a key tile, and splits end wherever ranges do
  kFixed,        // one number of splits for all sequences
  kPerSequence,  // the caller gives each sequence's number
  kByLength,     // one split for every kSplitKeys keys
};

struct DecodeSchedule {
  core::GqaPacking packing;  // of one block
  int32_t head_groups = 0;
  int32_t head_groups_per_kv_head = 1;
  int32_t log_kv_heads = 0;  // log2 of a head group's KV heads; above 0 only with one query per sequence
  int32_t unit_shift = 0;    // kStreamK: log2 of a unit's tiles, so that a head group has under 2^30 units
  DecodedLengths decoded;
  SplitMode split_mode = SplitMode::kStreamK;
  int32_t max_splits = 1;       // per block, in every mode but kStreamK
  int32_t ranges = 1;           // per head group
  int32_t head_group_ctas = 1;  // CTAs per range; they stride over the head groups
  int32_t starting_units = 1;   // the cost of starting and ending an item
  int32_t even_splits = 1;      // a long block's units are a multiple of this power of two, so equals split alike
  int32_t known_units = 0;      // units per sequence, if the host knows them; else 0
  int32_t known_length = 0;     // units per range, if `known_units` is set
  int32_t partial_rows = 0;     // rows per partial
  int32_t row_floats = 0;       // floats per row of a partial
  float partial_tiles = 0.0F;   // a partial costs as much time as this many tiles
  bool limits_splits = true;    // whether min_range_length applies

  // Whether each CTA has at most two splits, one at each end of its only range.
  bool has_at_most_two_splits() const { return split_mode == SplitMode::kStreamK && head_group_ctas == head_groups; }
};

inline constexpr int32_t kSplitKeys = 1024;  // for kByLength

struct SequenceWork {
  core::Sequence sequence;
  int32_t blocks = 0;  // 0 if it has no rows, or is the prefill kernel's
  int32_t units = 0;   // per block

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

// Ranges stop shrinking where combining a block's partials would take longer than reading one range.
HEEDFUL_RULE int32_t min_range_length(const DecodeSchedule& schedule, int32_t units) {
  return static_cast<int32_t>(sqrtf(static_cast<float>(units) * schedule.partial_tiles));
}

// Returns the units per range. `longest` is the units of the longest sequence, and `all_alike` says that all have so
// many.
HEEDFUL_RULE int32_t range_length(const DecodeSchedule& schedule, int32_t total, int32_t longest, bool all_alike) {
  int32_t length = core::ceil_div(total, schedule.ranges);
  if (schedule.split_mode != SplitMode::kStreamK) return length;
  const int32_t min_length = min_range_length(schedule, longest);
  if (schedule.limits_splits) length = core::max(length, min_length);
  // Splitting a block starts one more item, and has two partials written and read. So equal sequences may do better if
  // no range runs from the middle of one into the next. A few idle CTAs cost nothing: memory or power is the limit.
  const int32_t sequence_units = all_alike ? longest : 0;
  const int32_t alignment = (sequence_units & (schedule.even_splits - 1)) == 0
                                ? sequence_units >> core::count_ones(schedule.even_splits - 1)
                                : sequence_units;
  if (alignment == 0 || alignment / 2 > length) return length;
  const int32_t aligned = core::round_up(length, alignment);
  const int32_t cost = aligned - length - schedule.starting_units - (length / 32);
  return static_cast<float>(cost) <= 4.0F * schedule.partial_tiles ? aligned : length;
}

// Returns the tile at which a block's `unit` starts. Rounding does no harm, since the result never falls as `unit`
// grows.
HEEDFUL_RULE int32_t first_tile_of(int32_t unit, int32_t units, int32_t tiles) {
  const float tile = (static_cast<float>(unit) * (static_cast<float>(tiles) / static_cast<float>(units))) + 0.5F;
  return unit == units ? tiles : core::min(static_cast<int32_t>(tile), tiles);
}

// A run of units of one block: a split, or the whole block.
struct Split {
  int32_t block_start;  // the block's first unit, counted from the start of its head group
  int32_t first;        // counted from the start of the block
  int32_t count;
  int32_t units;  // units of the whole block

  HEEDFUL_RULE bool is_whole() const { return count == units; }
};

// A row of a partial is one L2 line for its softmax state, then its accumulator, not yet divided by row_sum, in FP32 or
// FP16. Both are written in whole sectors, since L2 would otherwise fetch the rest of a sector from DRAM.
inline constexpr int32_t kSectorFloats = 8;
inline constexpr int32_t kLineFloats = 32;
HEEDFUL_RULE constexpr int32_t partial_row_floats(int32_t channels) {
  return kLineFloats + core::round_up(channels, kLineFloats);
}

// The splits of one block, and where their counter and partials lie in the workspace.
struct SplitGroup {
  int32_t splits;
  int32_t own;             // this split's index
  int32_t counter;         // the index of the counter of finished splits
  int32_t first_partial;   // split 0's partial
  int32_t later_partials;  // every other split's partial is this plus its index

  HEEDFUL_RULE int32_t partial(int32_t split) const { return split == 0 ? first_partial : later_partials + split; }
};

// Under kStreamK a range has at most two partials: one for a split that continues a block, and one for a split that
// begins a block. In the other modes every unit has a partial of its own.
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
