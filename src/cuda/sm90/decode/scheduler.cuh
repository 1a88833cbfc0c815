// Finds a worker's stretch of the work (plan/decode_work.hpp), and cuts it into items. Every block does this for
// itself from the lengths, which is quicker than a planning launch would be.
#pragma once

#include "cuda/common/record_fault.cuh"
#include "cuda/sm90/decode/shared.cuh"

namespace heedful::sm90::decode {

// Index `batch` stands for the rows past the last packed sequence.
template <Config kConfig>
HEEDFUL_DEVICE plan::SequenceWork work_of(const Parameters& parameters, bool bad_offsets, int32_t index) {
  const core::Batching& batching = parameters.problem.batching;
  const bool planned = parameters.plan != nullptr;
  const core::Sequence sequence = planned ? plan::resolve_planned(batching, parameters.plan[index])
                                          : plan::resolve_any(batching, index, bad_offsets);
  return plan::measure_work(parameters.problem, parameters.cut, kConfig.tile_keys(), index, sequence,
                            planned ? parameters.plan[index].len_q : sequence.len_q);
}

// Fills shared.stretch. For the whole block: each thread measures a run of sequences.
template <Config kConfig>
HEEDFUL_DEVICE void find_stretch(const Parameters& parameters, Shared<kConfig>& shared, bool bad_offsets) {
  const uint32_t sequences = parameters.problem.batching.batch + 1U;
  const uint32_t run = core::ceil_div<uint32_t>(sequences, kThreads);
  const uint32_t first = threadIdx.x * run;
  const int warp = static_cast<int>(threadIdx.x / arch::kWarpThreads);
  plan::SequenceWork work;
  int64_t own = 0;
#pragma unroll 1
  for (uint32_t end = min(first + run, sequences); end > first; --end) {
    work = work_of<kConfig>(parameters, bad_offsets, static_cast<int32_t>(end - 1));
    own += work.total();
  }
  const int64_t through = arch::inclusive_sum(own);
  if (arch::lane() == arch::kWarpThreads - 1) shared.warp_totals[warp] = through;
  __syncthreads();

  if (own > 0) {
    int64_t before = through - own;
    int64_t total = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      if (other < warp) before += shared.warp_totals[other];
      total += shared.warp_totals[other];
    }
    const int64_t length = plan::stretch_length(parameters.cut, total);
    const int64_t start = blockIdx.y * length;
    if (start >= before && start < before + own) {
      shared.stretch = {total, length, start, min(start + length, total), before, static_cast<int32_t>(first), work};
    }
  }
  __syncthreads();
}

// Walks the stretch, once for each of the worker's columns. For one warp.
template <Config kConfig>
class Scheduler {
 public:
  HEEDFUL_DEVICE Scheduler(const Parameters& parameters, Shared<kConfig>& shared, bool bad_offsets)
      : parameters_(parameters), shared_(shared), stretch_(shared.stretch), bad_offsets_(bad_offsets) {
    start_column(static_cast<int32_t>(blockIdx.x));
  }

  HEEDFUL_DEVICE void publish_next() {
    Handover& handover = shared_.item_handover[cursor_.slot()];
    Item& item = shared_.items[cursor_.slot()];
    handover.consumed.wait(cursor_.parity() ^ 1U);
    cursor_.advance();
    if (arch::lane() == 0) {
      cut_item(item);
      handover.loaded.arrive();
    }
    __syncwarp();
  }

 private:
  HEEDFUL_DEVICE void start_column(int32_t column) {
    column_ = column;
    position_ = stretch_.start;
    sequence_start_ = stretch_.sequence_start;
    sequence_ = stretch_.sequence;
    work_ = stretch_.work;
  }

  HEEDFUL_DEVICE void cut_item(Item& item) {
    if (position_ == stretch_.end) start_column(column_ + parameters_.cut.column_workers);
    if (position_ == stretch_.end || column_ >= parameters_.cut.columns) {
      item.work.sequence = kNoMoreItems;
      return;
    }
    while (position_ >= sequence_start_ + work_.total()) {
      sequence_start_ += work_.total();
      work_ = work_of<kConfig>(parameters_, bad_offsets_, ++sequence_);
    }
    const auto block = work_.blocks == 1 ? 0 : static_cast<int32_t>((position_ - sequence_start_) / work_.quanta);
    const int64_t block_start = sequence_start_ + (int64_t{block} * work_.quanta);
    const auto first = static_cast<int32_t>(position_ - block_start);
    const auto count = parameters_.cut.splitting == plan::Splitting::kBalanced
                           ? static_cast<int32_t>(min(int64_t{work_.quanta - first}, stretch_.end - position_))
                           : 1;
    position_ += count;

    core::WorkItem work;
    work.sequence = sequence_;
    work.first_query = block * parameters_.cut.queries;
    work.first_head = column_ * parameters_.packing.heads;
    work.kv_head = parameters_.columns_per_kv_head == 1 ? column_ : column_ / parameters_.columns_per_kv_head;
    work.first_channel = 0;
    core::assign_sequence(work, work_.sequence);
    core::assign_keys(work, parameters_.problem.rules, parameters_.cut.queries, 1, kConfig.tile_keys());
    const int32_t first_tile = plan::first_tile_of(first, work_.quanta, work.tiles.count());
    const int32_t end_tile = plan::first_tile_of(first + count, work_.quanta, work.tiles.count());
    item = {
        {block_start, first, count, work_.quanta}, work, work_.sequence, {first_tile, end_tile - first_tile}, column_};
  }

  const Parameters& parameters_;
  Shared<kConfig>& shared_;
  const Stretch& stretch_;
  const bool bad_offsets_;
  RingCursor<kItemSlots> cursor_;
  int32_t column_;
  int64_t position_;
  int64_t sequence_start_;
  int32_t sequence_;
  plan::SequenceWork work_;
};

}  // namespace heedful::sm90::decode
