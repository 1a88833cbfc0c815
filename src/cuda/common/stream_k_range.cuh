// Finds a CTA's stream-K range (plan/stream_k.hpp), and divides it into items. Every CTA does this for itself from the
// lengths, which is quicker than a planning launch. blockIdx.x is its first head group, and blockIdx.y its range.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/common/decode_item.cuh"

namespace heedful::gpu {

// Index `batch` stands for the rows past the last varlen sequence.
template <int kTileKeys>
HEEDFUL_DEVICE plan::SequenceWork work_of(const DecodeCall& call, bool bad_offsets, int32_t index) {
  const core::Batching& batching = call.problem.batching;
  const bool planned = call.plan != nullptr;
  const core::Sequence sequence = planned ? plan::resolve_planned(batching, call.plan[index], bad_offsets)
                                          : plan::resolve_any(batching, index, bad_offsets);
  return plan::measure_work(call.problem, call.schedule, kTileKeys, index, sequence,
                            planned ? call.plan[index].len_q : sequence.len_q);
}

// Prefetching lets a small page table arrive with the lengths, rather than after them. With a large table the call is
// too long for that latency to matter.
HEEDFUL_DEVICE void prefetch_page_table(const core::Batching& batching, int row) {
  const int entry = arch::lane() * static_cast<int>(arch::kLineBytes / sizeof(int32_t));
  if (row < batching.k_rows && batching.page_size != 0 && int64_t{entry} * batching.page_size < batching.k_slots) {
    const core::Matrix<int32_t>& table = batching.page_table;
    arch::prefetch_line(table.data + (row * table.row_stride) + (entry * table.column_stride));
  }
}

// A position among a head group's units, and a sequence that starts at or before it.
struct RangeCursor {
  int32_t position;
  int32_t sequence_start;  // the first unit of `sequence`
  int32_t sequence;
  plan::SequenceWork work;
};

// This CTA's range of a head group's units, from `start` up to `end`. It lives in shared memory.
struct StreamKRange {
  int32_t total;   // units of the whole head group
  int32_t length;  // units of every range but the last
  int32_t end;
  RangeCursor start;
  bool bad_offsets;
  uint64_t start_time;  // set by the thread that passes it to SharedCounter::join

  // The CTA's first kWarps warps call this. `scratch` is shared memory that is not yet in use. Returns the first of the
  // sequences that this thread has read, if any.
  template <int kWarps, int kTileKeys>
  HEEDFUL_DEVICE core::Sequence find(const DecodeCall& call, void* scratch, uint32_t index = blockIdx.y) {
    // The last warps prefetch the first rows, since they are the likeliest to be idle.
    prefetch_page_table(call.problem.batching, kWarps - 1 - static_cast<int>(threadIdx.x / arch::kWarpThreads));
    core::Sequence own;
    if (call.schedule.known_units == 0) {
      own = measure<kWarps, kTileKeys>(call, scratch, index);
    } else if (threadIdx.x == 0) {
      set_from_known_units(call, index);
    }
    arch::sync_first_warps<kWarps>();
    return own;
  }

  HEEDFUL_DEVICE plan::SplitGroup split_group_of(const DecodeCall& call, const DecodeItem& item) const {
    return plan::find_split_group(call.schedule, item.split, item.head_group, total, length);
  }

 private:
  // Sets the range from lengths that the host has measured. The cursor starts at the sequence before, as if that were
  // empty, so that RangeWalk resolves the right one.
  HEEDFUL_DEVICE void set_from_known_units(const DecodeCall& call, uint32_t index) {
    const int32_t each = call.schedule.known_units;
    const int32_t all = each * call.problem.batching.batch;
    const auto position_of = [&](int64_t range) {
      return static_cast<int32_t>(min(range * call.schedule.known_length, int64_t{all}));
    };
    const int32_t sequence = position_of(index) / each;
    total = all;
    length = call.schedule.known_length;
    end = position_of(index + 1);
    start = {position_of(index), sequence * each, sequence - 1, {}};
    bad_offsets = false;
  }

  // Sets the range from a prefix sum of the sequences' units. Each thread measures some consecutive sequences.
  template <int kWarps, int kTileKeys>
  HEEDFUL_DEVICE core::Sequence measure(const DecodeCall& call, void* scratch, uint32_t index) {
    struct Tally {
      int32_t sum;
      int32_t longest;
    };
    auto* const tallies = static_cast<Tally*>(scratch);
    const bool bad = (call.plan == nullptr || plan::rechecks_offsets(call.problem)) &&
                     has_bad_offsets(call.problem.batching, call.errors, kWarps * arch::kWarpThreads);
    const uint32_t batch = call.problem.batching.batch;
    const uint32_t per_thread = (batch / (kWarps * arch::kWarpThreads)) + 1;
    const uint32_t first = threadIdx.x * per_thread;
    const int warp = static_cast<int>(threadIdx.x / arch::kWarpThreads);
    plan::SequenceWork work;
    Tally own{};
#pragma unroll 1
    for (uint32_t after = min(first + per_thread, batch + (call.problem.batching.cu_seqlens_q ? 1 : 0)); after > first;
         --after) {
      work = work_of<kTileKeys>(call, bad, static_cast<int32_t>(after - 1));
      own = {own.sum + work.total(), max(own.longest, work.total())};
    }
    __syncwarp();
    tallies[warp] = {arch::warp_sum(own.sum), arch::warp_max(own.longest)};
    if (threadIdx.x == 0) {
      total = start.position = end = 0;
      bad_offsets = bad;
    }
    arch::sync_first_warps<kWarps>();

    const Tally other = arch::lane() < kWarps ? tallies[arch::lane()] : Tally{};
    const int32_t all = arch::warp_sum(other.sum);
    const int32_t longest = arch::warp_max(other.longest);
    const int32_t before = arch::warp_sum(arch::lane() < warp ? other.sum : 0) + arch::inclusive_sum(own.sum) - own.sum;
    if (own.sum > 0) {
      const int32_t each = plan::range_length(call.schedule, all, longest, int64_t{longest} * batch == all);
      const int64_t position = int64_t{index} * each;
      if (position >= before && position < before + own.sum) {
        total = all;
        length = each;
        start = {static_cast<int32_t>(position), before, static_cast<int32_t>(first), work};
        end = static_cast<int32_t>(min(position + each, int64_t{all}));
      }
    }
    return work.sequence;
  }
};

// Walks the range once for each of the CTA's head groups. One thread uses it.
struct RangeWalk {
  int32_t head_group;
  RangeCursor at;

  static HEEDFUL_DEVICE RangeWalk along(const StreamKRange& range, uint32_t first_head_group = blockIdx.x) {
    return {static_cast<int32_t>(first_head_group), range.start};
  }

  // Tiles start at multiples of `key_grid` slots.
  template <int kTileKeys>
  HEEDFUL_DEVICE void make_next_item(const DecodeCall& call, const StreamKRange& range, int32_t key_grid,
                                     DecodeItem& item) {
    const plan::DecodeSchedule& schedule = call.schedule;
    if (at.position == range.end) *this = {head_group + schedule.head_group_ctas, range.start};
    if (at.position == range.end || head_group >= schedule.head_groups) {
      item.work.sequence = DecodeItem::kNoMore;
      return;
    }
    while (at.position >= at.sequence_start + at.work.total()) {
      at.sequence_start += at.work.total();
      at.work = work_of<kTileKeys>(call, range.bad_offsets, ++at.sequence);
    }
    const int32_t units = at.work.units;
    const int32_t block = at.work.blocks == 1 ? 0 : (at.position - at.sequence_start) / units;
    const int32_t block_start = at.sequence_start + (block * units);
    const int32_t first = at.position - block_start;
    const int32_t count =
        schedule.split_mode == plan::SplitMode::kStreamK ? min(units - first, range.end - at.position) : 1;
    at.position += count;

    core::WorkItem work;
    work.sequence = at.sequence;
    work.first_query = block * schedule.packing.queries;
    work.first_head = head_group * schedule.packing.heads;
    work.kv_head = schedule.head_groups_per_kv_head == 1 ? head_group << schedule.log_kv_heads
                                                         : head_group / schedule.head_groups_per_kv_head;
    work.first_channel = 0;
    core::assign_sequence(work, at.work.sequence);
    core::with_simplified(call.problem.rules, [&](const core::MaskRules& rules) {
      core::assign_keys(work, rules, schedule.packing.queries, key_grid, kTileKeys);
    });
    const int32_t first_tile = plan::first_tile_of(first, units, work.tiles.count());
    const int32_t end_tile = plan::first_tile_of(first + count, units, work.tiles.count());
    item = {
        {block_start, first, count, units}, work, at.work.sequence, {first_tile, end_tile - first_tile}, head_group};
  }
};

}  // namespace heedful::gpu
