#include "plan/decode_schedule.hpp"

#include <bit>

#include "core/error.hpp"

namespace heedful::plan {
namespace {

// These limits bound the workspace where the host does not know the number of splits.
constexpr int32_t kMaxSplitsPerSequence = 32;
constexpr int32_t kMaxSplitsByLength = 64;

// An item's fixed cost: a CTA could read this many bytes while it starts and ends one, not counting its rows.
constexpr int32_t kStartingBytes = 40 * 1024;

core::GqaPacking pack_gqa(int32_t gqa_ratio, const DecodeKernel& kernel) {
  int32_t heads = core::min(gqa_ratio, kernel.max_heads);
  while (gqa_ratio % heads != 0) --heads;
  return core::GqaPacking::of(heads << kernel.log_kv_heads, kernel.rows);
}

void choose_split_mode(const core::Problem& problem, const DecodeKernel& kernel, DecodeSchedule& schedule) {
  const core::Scheduling& scheduling = problem.scheduling;
  const int32_t max_keys = problem.batching.max_len_k;
  const int32_t max_tiles = core::ceil_div(max_keys, kernel.tile_keys);
  const auto fix = [&](SplitMode split_mode, int32_t splits) {
    schedule.split_mode = split_mode;
    schedule.max_splits = core::max(core::min(splits, max_tiles), 1);
  };
  if (scheduling.splits_per_sequence) {
    fix(SplitMode::kPerSequence, kMaxSplitsPerSequence);
  } else if (scheduling.splits != 0) {
    fix(SplitMode::kFixed, scheduling.splits);
  } else if (scheduling.batch_invariant) {
    fix(SplitMode::kByLength, core::min(core::ceil_div(max_keys, kSplitKeys), kMaxSplitsByLength));
  } else if (max_tiles <= kernel.unsplit_tiles >> kernel.log_kv_heads) {
    fix(SplitMode::kFixed, 1);
  }
}

// An upper bound on the blocks of one head group, over the whole batch.
int64_t max_blocks(const core::Batching& batching, const DecodeSchedule& schedule) {
  const int32_t queries = schedule.packing.queries;
  const int64_t each = core::max(core::ceil_div(core::min(batching.max_len_q, schedule.decoded.max_len_q), queries), 1);
  int64_t blocks = each * batching.batch;
  if (batching.cu_seqlens_q) blocks = core::min(blocks, int64_t{batching.q_tokens / queries} + batching.batch) + 1;
  return blocks;
}

// Returns the unit_shift at which a head group's units fit the kernels' 32-bit counts, with room to round up.
int32_t fit_units(const core::Problem& problem, const DecodeSchedule& schedule, int32_t tile_keys) {
  constexpr int64_t kMaxUnits = int64_t{1} << 30U;
  const int64_t blocks = max_blocks(problem.batching, schedule) + 1;
  const int64_t each = kMaxUnits / blocks;
  if (each < core::max(schedule.starting_units + schedule.even_splits, schedule.max_splits)) {
    core::fail(HEEDFUL_UNSUPPORTED, "q: got ", blocks, " blocks of queries, too many for one call; give fewer");
  }
  const int32_t max_tiles = core::ceil_div(problem.batching.max_len_k, tile_keys);
  int32_t shift = 0;
  while ((max_tiles >> shift) + schedule.starting_units + schedule.even_splits > each) ++shift;
  return shift;
}

// Where the host knows all lengths, it measures the work itself, which spares every CTA the sum over the batch.
void measure_on_host(const core::Problem& problem, DecodeSchedule& schedule, int32_t tile_keys) {
  const core::Batching& batching = problem.batching;
  if (!batching.uniform() || batching.batch == 0 || batching.cache_rows || problem.scheduling.splits_per_sequence)
    return;
  const core::Sequence sequence = core::resolve_sequence(batching, 0);
  schedule.known_units = measure_work(problem, schedule, tile_keys, 0, sequence, sequence.len_q).total();
  schedule.known_length = range_length(schedule, schedule.known_units * batching.batch, schedule.known_units, true);
}

PartialSpace reserve_partials(const core::Problem& problem, const DecodeSchedule& schedule, size_t partial_bytes) {
  if (schedule.split_mode == SplitMode::kStreamK && schedule.ranges > 1) {
    return {schedule.head_groups * schedule.ranges, 2 * schedule.head_groups * schedule.ranges, partial_bytes};
  }
  if (schedule.max_splits == 1) return {};
  const int64_t blocks = max_blocks(problem.batching, schedule) * schedule.head_groups;
  if (blocks > core::kMaxTokens / schedule.max_splits) {
    core::fail(HEEDFUL_UNSUPPORTED, problem.scheduling.batch_invariant ? "batch_invariant" : "splits", ": ",
               schedule.max_splits, " splits for each of ", blocks,
               " blocks of queries are too many; give fewer splits");
  }
  const int32_t partials = static_cast<int32_t>(blocks) * schedule.max_splits;
  return {partials, partials, partial_bytes};
}

// Returns how many of the stream-K ranges that the GPU could run are worth launching.
int32_t useful_ranges(const core::Batching& batching, const DecodeSchedule& schedule, int32_t tile_keys) {
  const int64_t blocks = core::clamp<int64_t>(max_blocks(batching, schedule), 1, schedule.ranges);
  int64_t ranges = schedule.ranges;
  // An idle CTA would still keep PDL from starting the next kernel early.
  if (schedule.limits_splits) {
    const int32_t units = core::ceil_div(batching.max_len_k, tile_keys) + schedule.starting_units;
    ranges = core::min(ranges, blocks * core::ceil_div(units, core::max(min_range_length(schedule, units), 1)));
  }
  // If all blocks of a sequence are split alike, they read each tile at about the same time, and so only once from
  // DRAM.
  if (batching.uniform_q() && blocks > batching.batch && 2 * blocks <= ranges) ranges -= ranges % blocks;
  return static_cast<int32_t>(ranges);
}

DecodeSchedule schedule_head_groups(const core::Problem& problem, const DecodeKernel& kernel, DecodedLengths decoded,
                                    int32_t ctas) {
  DecodeSchedule schedule;
  schedule.packing = pack_gqa(problem.shape.gqa_ratio(), kernel);
  schedule.head_groups = problem.shape.heads / schedule.packing.heads;
  schedule.head_groups_per_kv_head = core::ceil_div(schedule.head_groups, problem.shape.kv_heads);
  schedule.log_kv_heads = kernel.log_kv_heads;
  schedule.decoded = decoded;
  // The division may leave a few SMs idle, which is harmless: fewer than all of them saturate memory.
  schedule.head_group_ctas = core::ceil_div(schedule.head_groups, core::ceil_div(schedule.head_groups, ctas));
  schedule.ranges = ctas / schedule.head_group_ctas;
  return schedule;
}

}  // namespace

DecodeSchedule schedule_whole_blocks(const core::Problem& problem, const DecodeKernel& kernel, DecodedLengths decoded,
                                     int32_t max_ctas) {
  constexpr int64_t kMaxGridRows = 65535;
  constexpr int64_t kMaxLengthReads = 1 << 22;  // each CTA reads the whole batch's lengths
  DecodeSchedule schedule = schedule_head_groups(problem, kernel, decoded, max_ctas);
  const int64_t affordable = core::max<int64_t>(kMaxLengthReads / core::max(problem.batching.batch, 1), 256);
  const int64_t ranges = core::min(max_blocks(problem.batching, schedule), core::min(affordable, kMaxGridRows));
  schedule.ranges = static_cast<int32_t>(core::clamp<int64_t>(ranges, 1, schedule.ranges));
  schedule.split_mode = SplitMode::kFixed;
  schedule.unit_shift = fit_units(problem, schedule, kernel.tile_keys);
  measure_on_host(problem, schedule, kernel.tile_keys);
  return schedule;
}

DecodeLayout lay_out_decode(const core::Problem& problem, const DecodeKernel& kernel, DecodedLengths decoded,
                            int32_t ctas) {
  DecodeSchedule schedule = schedule_head_groups(problem, kernel, decoded, ctas);
  const int32_t max_queries =
      core::min(problem.batching.max_len_q, core::min(decoded.max_len_q, schedule.packing.queries));
  schedule.partial_rows = core::max(max_queries, 1) * schedule.packing.heads;
  schedule.row_floats = partial_row_floats(kernel.partial_channels / (kernel.fp16_partials ? 2 : 1));
  const size_t partial_bytes = sizeof(float) * schedule.partial_rows * schedule.row_floats;
  const int32_t tile_bytes = kernel.tile_bytes << kernel.log_kv_heads;
  schedule.partial_tiles = kernel.partial_tiles != 0.0F
                               ? kernel.partial_tiles
                               : static_cast<float>(partial_bytes) / static_cast<float>(tile_bytes);
  schedule.starting_units = core::ceil_div(kStartingBytes + static_cast<int32_t>(partial_bytes / 2), tile_bytes);
  schedule.limits_splits = kernel.limits_splits;
  choose_split_mode(problem, kernel, schedule);
  // The workspace covers all ranges, even those dropped below, since another call may use them.
  const PartialSpace partials = reserve_partials(problem, schedule, partial_bytes);
  if (schedule.split_mode == SplitMode::kStreamK)
    schedule.ranges = useful_ranges(problem.batching, schedule, kernel.tile_keys);
  const int32_t batch = problem.batching.batch;
  if (batch > 1)
    schedule.even_splits = static_cast<int32_t>(std::bit_floor<uint32_t>(core::max(schedule.ranges / batch, 1)));
  schedule.unit_shift = fit_units(problem, schedule, kernel.tile_keys);
  measure_on_host(problem, schedule, kernel.tile_keys);
  return {schedule, partials};
}

}  // namespace heedful::plan
