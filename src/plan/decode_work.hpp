// How the decode kernel's work is measured and shared out.
//
// A column is a pack of heads. In each, the sequences' blocks of queries lie end to end, each some quanta long, and
// every worker takes an equal stretch. All columns are cut alike, so workers read the heads of a token at about the
// same time. A block that is cut leaves parts in the workspace, and whichever worker finishes last merges them.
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
  int32_t columns = 0;
  int32_t queries = 0;  // in one block
  DecodedLengths decoded;
  Splitting splitting = Splitting::kBalanced;
  int32_t most_parts = 1;      // unless balanced
  int32_t stretches = 1;       // of one column
  int32_t column_workers = 1;  // for each stretch; they take the columns in turn
  float part_tiles = 0.0F;     // merging a part takes as long as reading this many tiles
};

inline constexpr int32_t kStartingQuanta = 3;  // what starting and ending an item costs, in tiles
inline constexpr int32_t kPartKeys = 1024;     // for kByLength

struct SequenceWork {
  core::Sequence sequence;
  int32_t blocks = 0;  // 0 if it has no rows, or is the prefill kernel's
  int32_t quanta = 0;  // of each block

  HEEDFUL_RULE int64_t total() const { return int64_t{blocks} * quanta; }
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
  const core::VisibleKeys reach = core::sequence_keys(problem.rules, sequence.len_q, sequence.len_k);
  const int32_t keys = reach.sinks.size() + reach.window.size();
  const int32_t tiles = core::ceil_div(keys, tile_keys);
  if (cut.splitting == Splitting::kByLength) parts = core::ceil_div(keys, kPartKeys);

  SequenceWork work{sequence};
  if (sequence.rows.count > 0 && cut.decoded.contains(planned_len_q)) {
    work.blocks = sequence.len_q <= cut.queries ? 1 : core::ceil_div(sequence.len_q, cut.queries);
  }
  work.quanta = cut.splitting == Splitting::kBalanced ? tiles + kStartingQuanta
                                                      : core::clamp(core::min(parts, tiles), 1, cut.most_parts);
  return work;
}

// One worker merges a block's parts, so stretches stop shrinking where that would take longer than reading one.
HEEDFUL_RULE int64_t stretch_length(const DecodeCut& cut, int64_t total) {
  const auto least = static_cast<int64_t>(sqrtf(static_cast<float>(total) * cut.part_tiles));
  return core::max(core::ceil_div<int64_t>(total, cut.stretches), cut.splitting == Splitting::kBalanced ? least : 0);
}

// The first of a block's tiles that falls to a quantum. Rounding does no harm, since this never falls as they go on.
HEEDFUL_RULE int32_t first_tile_of(int32_t quantum, int32_t quanta, int32_t tiles) {
  const float share = (static_cast<float>(quantum) * (static_cast<float>(tiles) / static_cast<float>(quanta))) + 0.5F;
  return quantum == quanta ? tiles : core::min(static_cast<int32_t>(share), tiles);
}

// Some quanta of one block.
struct Part {
  int64_t block_start;  // in its column
  int32_t first;
  int32_t count;
  int32_t quanta;  // of the block

  HEEDFUL_RULE bool is_whole() const { return count == quanta; }
};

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
HEEDFUL_RULE Meeting find_meeting(const DecodeCut& cut, const Part& part, int32_t column, int64_t total,
                                  int64_t length) {
  if (cut.splitting != Splitting::kBalanced) {
    const auto first = static_cast<int32_t>((column * total) + part.block_start);
    return {part.quanta, part.first, first, first, first};
  }
  const auto stretch_of = [&](int32_t quantum) { return static_cast<int32_t>((part.block_start + quantum) / length); };
  const int32_t first = stretch_of(0);
  const int32_t counter = (column * cut.stretches) + first;
  return {stretch_of(part.quanta - 1) - first + 1, stretch_of(part.first) - first, counter,
          (cut.columns * cut.stretches) + counter, counter};
}

}  // namespace heedful::plan
