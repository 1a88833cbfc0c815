// How the decode kernel's work is measured and shared out.
//
// A unit is one block of a sequence's queries for one column (a pack of heads), and is some quanta long. All units lie
// end to end, column by column, and each worker takes an equal stretch. A unit cut by a stretch's end is left as parts
// for the merge kernel.
#pragma once

#include <cstdint>

#include "core/work_item.hpp"
#include "plan/planned_sequence.hpp"

namespace heedful::plan {

enum class Splitting : uint8_t {
  kBalanced,  // a quantum is a key tile, and parts end wherever stretches do
  kFixed,     // in these three a quantum is a part, so a sequence is cut the same way among any neighbours
  kPerSequence,
  kByLength,
};

struct DecodeCut {
  int32_t columns = 0;
  int32_t queries = 0;  // in one block
  int32_t tile_keys = 0;
  DecodedLengths decoded;
  Splitting splitting = Splitting::kBalanced;
  int32_t most_parts = 1;  // unless balanced
};

// Starting and ending an item takes about as long as this many tiles take to arrive.
inline constexpr int32_t kLeastQuanta = 4;
inline constexpr int32_t kPartKeys = 1024;  // for kByLength

struct SequenceWork {
  core::Sequence sequence;
  int32_t blocks = 0;  // 0 if it has no rows, or is the prefill kernel's
  int32_t quanta = 0;  // of each block

  HEEDFUL_RULE int64_t total() const { return int64_t{blocks} * quanta; }
};

// `planned` is the sequence as a plan has it, or as plan_sequence finds it now.
HEEDFUL_RULE SequenceWork measure_work(const core::Problem& problem, const DecodeCut& cut,
                                       const PlannedSequence& planned) {
  SequenceWork work;
  if (planned.rows.count == 0 || !cut.decoded.contains(planned.len_q)) return work;
  core::Sequence& sequence = work.sequence;
  sequence = resolve_planned(problem.batching, planned);

  int32_t parts = cut.most_parts;
  if (cut.splitting == Splitting::kPerSequence && !sequence.fault && sequence.len_q > 0) {
    parts = problem.scheduling.splits_per_sequence[planned.index];
    if (parts < 1) sequence.fault = {core::FaultKind::kSplits, planned.index, parts, core::kMaxTokens};
  }
  if (sequence.fault) sequence.len_q = 0;
  const core::VisibleKeys reach = core::sequence_keys(problem.rules, sequence.len_q, sequence.len_k);
  const int32_t keys = reach.sinks.size() + reach.window.size();
  const int32_t tiles = core::ceil_div(keys, cut.tile_keys);
  if (cut.splitting == Splitting::kByLength) parts = core::ceil_div(keys, kPartKeys);

  work.blocks = core::max(core::ceil_div(sequence.len_q, cut.queries), 1);
  work.quanta = cut.splitting == Splitting::kBalanced
                    ? core::max(tiles, kLeastQuanta)
                    : core::max(core::min(parts, core::min(tiles, cut.most_parts)), 1);
  return work;
}

// The first of an item's `tiles` that falls to a quantum.
HEEDFUL_RULE int32_t first_tile_of(int32_t quantum, int32_t quanta, int32_t tiles) {
  if (quanta == tiles) return quantum;
  return static_cast<int32_t>(int64_t{quantum} * tiles / quanta);
}

}  // namespace heedful::plan
