// The prefill kernel's tile scheduler: a warp that takes item indices, and turns each into an Item for the other warps.
#pragma once

#include "core/lookups.hpp"
#include "cuda/common/record_fault.cuh"
#include "cuda/common/shared_counter.cuh"
#include "cuda/sm90/prefill/shared.cuh"
#include "cuda/tile/output.cuh"

namespace heedful::sm90::prefill {

// Returns the plan's last entry that starts at or before item `index`. Indices only grow, so the search resumes at
// `entry`.
HEEDFUL_DEVICE int32_t find_entry(const plan::PrefillPlan& plan, int32_t entry, int32_t index) {
  for (int passed = arch::kWarpThreads; passed == arch::kWarpThreads; entry += passed) {
    const int32_t probe = entry + 1 + arch::lane();
    passed = __popc(__ballot_sync(arch::kAllLanes, probe < plan.entries && plan.entry(probe).first_item <= index));
  }
  return entry;
}

// Fills in `split`, and returns the unsplit item's index. Splits that read the same keys run together.
HEEDFUL_DEVICE int32_t place_split(plan::PrefillSplit& split, int32_t index, int32_t unsplit_items) {
  if (split.count == 1) return index;
  split.own = index / unsplit_items;
  index -= split.own * unsplit_items;
  split.first_partial += index * split.count;
  return index;
}

// Fills in the item's sequence, queries, heads, channels and split. One lane calls this.
template <Config kConfig>
HEEDFUL_DEVICE void place_item(core::WorkItem& item, plan::PrefillSplit& split, const Parameters& parameters,
                               int32_t entry, int32_t index) {
  const plan::PrefillTiling tiling = parameters.tiling;
  // Without a plan, the head groups of the whole batch are ordered as one list.
  int32_t first_sequence = 0;
  int32_t head_groups = tiling.head_groups * parameters.problem.batching.batch;
  int32_t rows = parameters.problem.batching.q_tokens;
  if constexpr (kConfig.has_split_kv) split = {.count = parameters.splits};
  if (parameters.plan != nullptr) {
    const plan::PrefillEntry& planned = parameters.plan->entry(entry);
    first_sequence = planned.sequence.index;
    head_groups = tiling.head_groups;
    rows = planned.sequence.rows.count;
    index -= planned.first_item;
    if constexpr (kConfig.has_split_kv) split = {.count = planned.splits, .first_partial = planned.first_partial};
  }
  const int32_t blocks = tiling.blocks(rows);
  if constexpr (kConfig.has_split_kv) index = place_split(split, index, head_groups * blocks);
  const plan::BlockPlace place = parameters.order.place(index, head_groups, blocks);
  const int32_t head_group = place.head_group % tiling.head_groups;
  item.sequence = first_sequence + (place.head_group / tiling.head_groups);
  item.first_query = place.block * tiling.queries;
  item.first_head = head_group / parameters.value_slices * parameters.packing.heads;
  item.first_channel = head_group % parameters.value_slices * kConfig.dim_v;
  item.kv_head = head_group / parameters.order.head_groups_per_kv_head;
}

// Fills in the item's lengths, and `sequence`. One lane calls this.
HEEDFUL_DEVICE void resolve_item(core::WorkItem& item, core::Sequence& sequence, const Parameters& parameters,
                                 int32_t entry, const bool& bad_offsets) {
  const core::Batching& batching = parameters.problem.batching;
  sequence = parameters.plan != nullptr
                 ? plan::resolve_planned(batching, parameters.plan->entry(entry).sequence, bad_offsets)
                 : core::resolve_sequence(batching, item.sequence);
  core::assign_sequence(item, sequence);
  gpu::record_fault(parameters.errors, sequence.fault);
}

// The whole warp checks the sequence's index data.
HEEDFUL_DEVICE bool has_bad_lookups(const Parameters& parameters, int32_t index, const core::Sequence& sequence) {
  const core::Problem& problem = parameters.problem;
  if (!core::has_lookups(problem) || sequence.fault) return static_cast<bool>(sequence.fault);
  const core::VisibleKeys keys = core::sequence_keys(problem.rules, sequence.len_q, sequence.len_k);
  const core::Fault fault = core::check_lookups(problem, index, sequence, keys, {arch::lane(), arch::kWarpThreads});
  gpu::record_fault(parameters.errors, fault);
  return __any_sync(arch::kAllLanes, static_cast<bool>(fault)) != 0;
}

// Fills in the rest of the item. One lane calls this.
template <Config kConfig>
HEEDFUL_DEVICE void complete_item(Item& item, const Parameters& parameters, int32_t segment) {
  const core::Problem& problem = parameters.problem;
  core::WorkItem& work = item.work;
  core::assign_keys(work, problem.rules, parameters.tiling.queries, parameters.key_grid, kConfig.tile_keys);
  if constexpr (kConfig.has_split_kv) {
    if (item.split.count > 1 && !plan::keep_split(work, item.split, kConfig.tile_keys)) {
      work.rows.count = work.len_q = work.len_k = 0;  // a surplus split writes no rows
      core::give_hidden_tile(work);
      item.split = {};
    }
    for (bool& is_stored : item.is_stored) is_stored = true;
  }
  item.segment = plan::keep_segment(work, segment, kConfig.tile_keys);
  if (kConfig.has_split_kv && !item.segment.is_last) item.split = {};
  item.tiles = work.tiles.count();
  item.scale = tile::ScoreScale::of(problem, work);
  item.inner = kConfig.general || item.scale.factor == 1.0F ? work.inner : core::TileRange{};
  item.has_simple_rows = !problem.scoring.sink_logits && work.poisoned == 0 && work.len_q == work.rows.count ? 1 : 0;
  item.first_window = core::first_window_of(work, problem.rules);
  item.out_factor = tile::output_scale(problem.scales, work);
}

HEEDFUL_DEVICE int32_t count_clusters(const Parameters& parameters) {
  const auto launched = static_cast<int32_t>(gridDim.x) / parameters.cluster;
  return parameters.plan != nullptr ? min(launched, parameters.plan->clusters) : launched;
}

// Returns this cluster's item after `index`, or `index` again while that has segments left. One lane calls this.
template <Config kConfig>
HEEDFUL_DEVICE int32_t take_next_index(const Parameters& parameters, Shared<kConfig>& shared,
                                       ItemState<kConfig> item_state, int32_t index, int32_t items) {
  const int32_t clusters = count_clusters(parameters);
  const bool has_ended = shared.items[item_state.index()].segment.is_last;
  if (parameters.counter == nullptr) return has_ended ? index + clusters : index;
  Barrier& received = shared.index_received[item_state.index()];
  int32_t& mailbox = shared.next_index[item_state.index()];
  if (arch::cluster_rank() != 0) {
    received.arrive_expecting(sizeof(mailbox));
    received.wait(item_state.phase());
    return mailbox;
  }
  // The counter is incremented once after each item, so `items` times in all.
  const int32_t next = has_ended ? clusters + parameters.counter->draw_number(items, parameters.errors) : index;
  if (parameters.cluster > 1) received.send(&mailbox, next, 1);
  return next;
}

// Waits until the K producer asks for the next item. A short item would ask too late, so the item before asks for it.
template <Config kConfig>
HEEDFUL_DEVICE void wait_until_wanted(Shared<kConfig>& shared, ItemState<kConfig> item_state) {
  if constexpr (Shared<kConfig>::kSpareStages > 0 && kConfig.stages_output()) {
    const ItemState<kConfig> previous = item_state.advanced((2 * kConfig.item_stages()) - 1);
    shared.item_wanted[previous.index()].wait(previous.phase());
    if (shared.items[item_state.index()].tiles < kLookaheadTiles) return;
  }
  shared.item_wanted[item_state.index()].wait(item_state.phase());
}

// Working out an item takes a lane longer than a tile or two take the consumers. So where a cluster's items are known
// beforehand, are short and have no index data to check, several lanes work out one each.
template <Config kConfig>
HEEDFUL_DEVICE void schedule_items(const Parameters& parameters, Shared<kConfig>& shared) {
  const core::Problem& problem = parameters.problem;
  constexpr int kAtOnce = kConfig.max_items_at_once();
  const bool leads = arch::lane() == 0;
  // With no index data to read, the first item is ready by the time the previous kernel ends.
  const bool reads_scales =
      problem.scales.q.table || problem.scales.k.table || problem.scales.v.table || problem.scales.out.table;
  if (parameters.plan != nullptr || core::has_lookups(problem) || reads_scales) arch::pdl_wait();
  // This follows any PDL wait, so that a decode kernel launched next need not wait at all.
  arch::pdl_launch_dependents();
  const int32_t items = parameters.plan != nullptr ? parameters.plan->items : parameters.items;

  shared.bad_offsets = plan::rechecks_offsets(problem) &&
                       __any_sync(arch::kAllLanes, gpu::finds_bad_offset(problem.batching, parameters.errors,
                                                                         arch::lane(), arch::kWarpThreads));
  __syncwarp();

  ItemState<kConfig> item_state;
  int32_t entry = 0;
  auto index = static_cast<int32_t>(blockIdx.x) / parameters.cluster;
  if (index >= count_clusters(parameters)) index = items;
  for (bool first = true; index < items; first = false, item_state.advance()) {
    if (parameters.plan != nullptr) entry = find_entry(*parameters.plan, entry, index);
    const int own = arch::lane() % kAtOnce;
    const int32_t own_index = index + (own * count_clusters(parameters));
    const bool fills = arch::lane() < (kAtOnce > 1 ? parameters.items_at_once : 1) && own_index < items;
    const uint32_t stage = item_state.advanced(own).index();
    Item& item = shared.items[stage];
    if (fills) {
      place_item<kConfig>(item.work, item.split, parameters, entry, own_index);
      resolve_item(item.work, shared.sequences[own], parameters, entry, shared.bad_offsets);
    }
    __syncwarp();
    const Item& previous = shared.items[item_state.previous_index()];
    const int32_t sequence = shared.items[item_state.index()].work.sequence;
    const bool poisoned = !first && previous.work.sequence == sequence
                              ? previous.work.poisoned != 0
                              : has_bad_lookups(parameters, sequence, shared.sequences[0]);
    __syncwarp();
    if (fills) {
      item.work.poisoned = poisoned ? 1 : 0;  // never set where several lanes fill items
      complete_item<kConfig>(item, parameters, first || previous.segment.is_last ? 0 : previous.segment.index + 1);
      shared.item_ready[stage].arrive();
    }
    if constexpr (kAtOnce > 1) {
      __syncwarp();
      const int last = __popc(__ballot_sync(arch::kAllLanes, fills)) - 1;
      item_state = item_state.advanced(last);
      index += last * count_clusters(parameters);
    }
    if (leads) {
      if (first && parameters.counter != nullptr && arch::cluster_rank() == 0) {
        arch::pdl_wait();
        parameters.counter->join(items, arch::nanoseconds());
      }
      wait_until_wanted(shared, item_state);
      index = take_next_index(parameters, shared, item_state, index, items);
    }
    __syncwarp();
    index = arch::uniform(index);
  }
  if (leads) {
    shared.items[item_state.index()].tiles = 0;
    shared.item_ready[item_state.index()].arrive();
  }
}

}  // namespace heedful::sm90::prefill
