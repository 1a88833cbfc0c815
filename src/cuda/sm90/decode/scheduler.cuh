// Finds a worker's stretch of the work (plan/decode_work.hpp), and cuts it into items. Every block does this for
// itself from the lengths, which is quicker than a planning launch would be.
#pragma once

#include "cuda/common/record_fault.cuh"
#include "cuda/sm90/decode/shared.cuh"

namespace heedful::sm90::decode {

// Index `batch` stands for the rows past the last packed sequence.
HEEDFUL_DEVICE plan::SequenceWork work_of(const Parameters& parameters, bool bad_offsets, int32_t index) {
  const plan::PlannedSequence planned = parameters.plan != nullptr
                                            ? parameters.plan[index]
                                            : plan::plan_sequence(parameters.problem.batching, index, bad_offsets);
  return plan::measure_work(parameters.problem, parameters.cut, planned);
}

// Fills shared.stretch. For the whole block.
template <Config kConfig>
HEEDFUL_DEVICE void find_stretch(const Parameters& parameters, Shared<kConfig>& shared, bool bad_offsets) {
  const int64_t sequences = int64_t{parameters.problem.batching.batch} + 1;
  const int64_t run = core::ceil_div<int64_t>(sequences, kThreads);
  const int64_t first = threadIdx.x * run;
  int64_t own = 0;
#pragma unroll 1
  for (int64_t index = first; index < min(first + run, sequences); ++index) {
    own += work_of(parameters, bad_offsets, static_cast<int32_t>(index)).total();
  }
  const int64_t through = arch::inclusive_sum(own);
  if (arch::lane() == arch::kWarpThreads - 1) shared.warp_totals[threadIdx.x / arch::kWarpThreads] = through;
  if (threadIdx.x == 0) shared.stretch = {.column = parameters.cut.columns};
  __syncthreads();

  int64_t before = through - own;
  int64_t total = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < threadIdx.x / arch::kWarpThreads) before += shared.warp_totals[warp];
    total += shared.warp_totals[warp];
  }
  const int64_t all_columns = total * parameters.cut.columns;
  if (parameters.parts.job_count != nullptr && blockIdx.x == 0 && threadIdx.x == 0) {
    *parameters.parts.job_count = static_cast<int32_t>(all_columns);
  }
  if (own > 0) {
    const int64_t length = core::ceil_div<int64_t>(all_columns, gridDim.x);
    const int64_t start = blockIdx.x * length;
    const int64_t offset = (start % total) - before;
    if (start < all_columns && offset >= 0 && offset < own) {
      shared.stretch = {length, offset, static_cast<int32_t>(start / total), static_cast<int32_t>(first)};
    }
  }
  __syncthreads();
}

// Walks the stretch. For one warp.
template <Config kConfig>
class Scheduler {
 public:
  HEEDFUL_DEVICE Scheduler(const Parameters& parameters, Shared<kConfig>& shared, bool bad_offsets)
      : parameters_(parameters),
        shared_(shared),
        bad_offsets_(bad_offsets),
        offset_(shared.stretch.offset),
        column_(shared.stretch.column),
        sequence_(shared.stretch.sequence) {}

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
  HEEDFUL_DEVICE bool balanced() const { return parameters_.cut.splitting == plan::Splitting::kBalanced; }

  HEEDFUL_DEVICE void cut_item(Item& item) {
    const int64_t length = shared_.stretch.length;
    plan::SequenceWork work;
    while (true) {
      if (done_ == length || column_ == parameters_.cut.columns) return finish(item);
      work = work_of(parameters_, bad_offsets_, sequence_);
      if (offset_ < work.total()) break;
      offset_ -= work.total();
      if (sequence_++ == parameters_.problem.batching.batch) {
        sequence_ = 0;
        ++column_;
      }
    }
    const auto block = work.blocks == 1 ? 0 : static_cast<int32_t>(offset_ / work.quanta);
    const auto first = static_cast<int32_t>(offset_ - (int64_t{block} * work.quanta));
    const auto count = balanced() ? static_cast<int32_t>(min(int64_t{work.quanta - first}, length - done_)) : 1;
    describe(item, work, block, first, count);
    assign_part(item, work.quanta, first, count);
    offset_ += count;
    done_ += count;
  }

  // Quanta first .. first + count - 1 of a block.
  HEEDFUL_DEVICE void describe(Item& item, const plan::SequenceWork& work, int32_t block, int32_t first,
                               int32_t count) {
    const core::MaskRules& rules = parameters_.problem.rules;
    core::WorkItem described;
    described.sequence = sequence_;
    described.first_query = block * parameters_.cut.queries;
    described.first_head = column_ * parameters_.packing.heads;
    described.kv_head = column_ / parameters_.columns_per_kv_head;
    described.first_channel = 0;
    core::assign_sequence(described, work.sequence);
    core::assign_keys(described, rules, parameters_.cut.queries, 1, kConfig.tile_keys());
    gpu::record_fault(parameters_.errors, work.sequence.fault);

    const int32_t first_tile = plan::first_tile_of(first, work.quanta, described.tiles.count());
    const int32_t end_tile = plan::first_tile_of(first + count, work.quanta, described.tiles.count());
    item.work = described;
    item.sequence = work.sequence;
    item.tiles = {first_tile, end_tile - first_tile};
    item.fills_empty_rows = block == 0 && first == 0 ? 1 : 0;
    // A NaN part spoils its whole block in the merge, but no other block.
    item.checked_keys = work.blocks == 1 ? described.tiles.keys_of(item.tiles, kConfig.tile_keys())
                                         : core::sequence_keys(rules, work.sequence.len_q, work.sequence.len_k);
  }

  // When balanced, a worker has at most two parts: slot w continues a unit, and slot workers + w begins one, whose
  // merge is job w. Otherwise slots and jobs are numbered as quanta are.
  HEEDFUL_DEVICE void assign_part(Item& item, int32_t quanta, int32_t first, int32_t count) {
    const auto worker = static_cast<int32_t>(blockIdx.x);
    const int64_t length = shared_.stretch.length;
    const int32_t job = balanced() ? worker : static_cast<int32_t>((worker * length) + done_);
    const bool begins = first == 0 && count < quanta;
    item.part_slot = count == quanta ? kNotSplit : job + (balanced() && begins ? static_cast<int32_t>(gridDim.x) : 0);
    if (begins) {
      const int32_t parts =
          balanced() ? 1 + core::ceil_div(quanta - count, static_cast<int32_t>(min(length, int64_t{quanta}))) : quanta;
      parameters_.parts.jobs[job] = {parts, item.part_slot, job, item.work};
      has_job_ = true;
    } else if (!balanced() && parameters_.parts.jobs != nullptr) {
      parameters_.parts.jobs[job].parts = 0;
    }
  }

  HEEDFUL_DEVICE void finish(Item& item) {
    item.work.sequence = kNoMoreItems;
    if (balanced() && !has_job_) parameters_.parts.jobs[blockIdx.x].parts = 0;
  }

  const Parameters& parameters_;
  Shared<kConfig>& shared_;
  const bool bad_offsets_;
  RingCursor<kItemSlots> cursor_;
  int64_t offset_;    // from the start of the sequence
  int64_t done_ = 0;  // quanta of the stretch
  int32_t column_;
  int32_t sequence_;
  bool has_job_ = false;
};

}  // namespace heedful::sm90::decode
