// The scheduler warp: draws item numbers, and turns each into a WorkItem for the other warps.
#pragma once

#include "core/lookups.hpp"
#include "cuda/common/record_fault.cuh"
#include "cuda/common/shared_counter.cuh"
#include "cuda/sm90/prefill/shared.cuh"

namespace heedful::sm90::prefill {

// The last entry that starts at or before item `index`. Numbers only grow, so the search goes on from `entry`.
HEEDFUL_DEVICE int32_t find_entry(const plan::PrefillPlan& plan, int32_t entry, int32_t index) {
  for (int passed = arch::kWarpThreads; passed == arch::kWarpThreads; entry += passed) {
    const int32_t probe = entry + 1 + arch::lane();
    passed = __popc(__ballot_sync(arch::kAllLanes, probe < plan.entries && plan.entry(probe).first_item <= index));
  }
  return entry;
}

// Fills in the item's sequence, queries, heads and channels. For one lane.
template <Config kConfig>
HEEDFUL_DEVICE void place_item(core::WorkItem& item, const Parameters& parameters, int32_t entry, int32_t index) {
  const plan::PrefillCut cut = parameters.cut;
  // Without a plan, the whole batch is ordered as one run of columns.
  int32_t first_sequence = 0;
  int32_t columns = cut.columns * parameters.problem.batching.batch;
  int32_t rows = parameters.problem.batching.q_tokens;
  if (parameters.plan != nullptr) {
    const plan::PrefillEntry& planned = parameters.plan->entry(entry);
    first_sequence = planned.sequence.index;
    columns = cut.columns;
    rows = planned.sequence.rows.count;
    index -= planned.first_item;
  }
  const plan::BlockPlace place = parameters.order.place(index, columns, core::ceil_div(rows, cut.queries));
  const int32_t column = place.column % cut.columns;
  item.sequence = first_sequence + (place.column / cut.columns);
  item.first_query = place.block * cut.queries;
  item.first_head = column / parameters.value_parts * parameters.packing.heads;
  item.first_channel = column % parameters.value_parts * kConfig.dim_v;
  item.kv_head = column / parameters.order.columns_per_kv_head;
}

// Fills in the item's lengths, and whether it is spoiled. `previous` may be null. For the whole warp.
HEEDFUL_DEVICE void resolve_item(core::WorkItem& item, const core::WorkItem* previous, const Parameters& parameters,
                                 int32_t entry) {
  const core::Problem& problem = parameters.problem;
  const int32_t index = item.sequence;
  const core::Sequence sequence = parameters.plan != nullptr
                                      ? plan::resolve_planned(problem.batching, parameters.plan->entry(entry).sequence)
                                      : core::resolve_sequence(problem.batching, index);
  if (arch::lane() == 0) core::assign_sequence(item, sequence);
  if (previous != nullptr && previous->sequence == index) {
    if (arch::lane() == 0) item.spoiled = previous->spoiled;
    return;
  }
  const core::VisibleKeys keys = core::sequence_keys(problem.rules, sequence.len_q, sequence.len_k);
  const core::Fault fault =
      sequence.fault ? sequence.fault
                     : core::check_lookups(problem, index, sequence, keys, {arch::lane(), arch::kWarpThreads});
  gpu::record_fault(parameters.errors, fault);
  if (__any_sync(arch::kAllLanes, static_cast<bool>(fault)) && arch::lane() == 0) item.spoiled = 1;
}

// The item after `index` for this worker. For one lane.
template <Config kConfig>
HEEDFUL_DEVICE int32_t draw_index(const Parameters& parameters, Shared<kConfig>& shared, RingCursor<kItemSlots> cursor,
                                  int32_t index, int32_t items) {
  const auto workers = static_cast<int32_t>(gridDim.x) / parameters.cluster;
  if (parameters.counter == nullptr) return index + workers;
  Barrier& received = shared.index_received[cursor.slot()];
  int32_t& mailbox = shared.drawn_index[cursor.slot()];
  if (arch::cluster_rank() != 0) {
    received.arrive_expecting(sizeof(mailbox));
    received.wait(cursor.parity());
    return mailbox;
  }
  // Each item is followed by one draw.
  const int32_t drawn = workers + parameters.counter->draw(items);
  if (parameters.cluster > 1) received.send(&mailbox, drawn, 1);
  return drawn;
}

template <Config kConfig>
HEEDFUL_DEVICE void schedule_items(const Parameters& parameters, Shared<kConfig>& shared) {
  const core::Problem& problem = parameters.problem;
  const bool leads = arch::lane() == 0;
  // With no index data to read, the first item is ready by the time the previous kernel ends.
  if (parameters.plan != nullptr || core::has_lookups(problem)) arch::wait_for_earlier_kernels();
  const int32_t items = parameters.plan != nullptr ? parameters.plan->items : parameters.items;

  RingCursor<kItemSlots> cursor;
  int32_t entry = 0;
  auto index = static_cast<int32_t>(blockIdx.x) / parameters.cluster;
  for (bool first = true; index < items; first = false, cursor.advance()) {
    if (parameters.plan != nullptr) entry = find_entry(*parameters.plan, entry, index);
    core::WorkItem& item = shared.items[cursor.slot()];
    if (leads) place_item<kConfig>(item, parameters, entry, index);
    __syncwarp();
    resolve_item(item, first ? nullptr : &shared.items[cursor.advanced(kItemSlots - 1).slot()], parameters, entry);
    if (leads) {
      const int32_t grid = problem.batching.page_size != 0 ? parameters.k_map.box_tokens : 1;
      core::assign_keys(item, problem.rules, parameters.cut.queries, grid, kConfig.tile_keys);
      shared.item_ready[cursor.slot()].arrive();

      if (first && parameters.counter != nullptr && arch::cluster_rank() == 0) {
        arch::wait_for_earlier_kernels();
        parameters.counter->join();
      }
      // Drawing no earlier than needed is what makes longest-first end level.
      shared.item_wanted.wait(cursor.steps % 2);
      index = draw_index(parameters, shared, cursor, index, items);
    }
    index = arch::uniform(index);
  }
  if (leads) {
    shared.items[cursor.slot()].sequence = kNoMoreItems;
    shared.item_ready[cursor.slot()].arrive();
  }
}

}  // namespace heedful::sm90::prefill
