// One item of a decode kernel, and the steps around it that all such kernels share: prefetching, checking index data,
// and filling empty rows.
#pragma once

#include "cuda/common/decode_call.hpp"
#include "cuda/common/record_fault.cuh"
#include "cuda/tile/gather.cuh"
#include "cuda/tile/merge.cuh"
#include "plan/key_copy.hpp"

namespace heedful::gpu {

struct DecodeItem {
  static constexpr int32_t kNoMore = -1;  // in work.sequence, it marks the end of a CTA's items

  plan::Split split;
  core::WorkItem work;  // the whole block
  core::Sequence sequence;
  core::TileRange tiles;  // the split's tiles
  int32_t head_group;
};

// Gives a split with no tiles one that is fully masked, so that a pipeline needs no special case for it.
HEEDFUL_DEVICE void ensure_a_tile(DecodeItem& item) {
  if (item.work.sequence == DecodeItem::kNoMore || item.tiles.count > 0) return;
  core::give_hidden_tile(item.work);
  item.tiles = {0, 1};
}

// Chooses the L2 policy for K and V. Only a sequence of several blocks comes back to a tile later, since all head
// groups read it at about the same time.
HEEDFUL_DEVICE arch::Reuse reuse_of(const DecodeCall& call, const core::WorkItem& item) {
  return item.len_q > call.schedule.packing.queries ? arch::Reuse::kLikely : arch::Reuse::kNever;
}

HEEDFUL_DEVICE int count_live_rows(const core::WorkItem& item, const core::GqaPacking& packing) {
  return min(item.len_q - item.first_query, packing.queries) * packing.heads;
}

// One tile, or one key, of one KV head. In an item with several KV heads, consecutive steps cycle through the heads.
struct Step {
  int index;
  int32_t kv_head;

  static HEEDFUL_DEVICE Step of(const plan::DecodeSchedule& schedule, const core::WorkItem& item, int step) {
    const int index = step >> schedule.log_kv_heads;
    return {index, item.kv_head + step - (index << schedule.log_kv_heads)};
  }
};

HEEDFUL_DEVICE tile::WarpRows rows_from(const DecodeCall& call, int first_row) {
  return {call.schedule.packing, call.problem.rules, 0, first_row};
}

// While memory is saturated, each dependent read takes microseconds. So a warp asks well ahead for what an item needs
// first: its queries and its first pages.
HEEDFUL_DEVICE void prefetch_start(const DecodeCall& call, const DecodeItem& item, int tile_keys) {
  const core::WorkItem& work = item.work;
  if (work.sequence == DecodeItem::kNoMore) return;
  const core::HeadTensor& q = call.problem.q;
  const int row_bytes = call.problem.shape.dim * core::element_bytes(q.dtype);
#pragma unroll 1
  for (int index = arch::lane(); index < count_live_rows(work, call.schedule.packing); index += arch::kWarpThreads) {
    const tile::Row row = rows_from(call, 0).at(work, index);
    const auto* const channels = static_cast<const char*>(q.row(work.rows.outer, row.out_token, row.head));
#pragma unroll 1
    for (int byte = 0; byte < row_bytes; byte += arch::kLineBytes) arch::prefetch_line(channels + byte);
  }
  const int ahead = arch::lane() % 8 * tile_keys;
  tile::prefetch_pages(call.problem.batching, work, work.tiles.at(item.tiles.first, tile_keys), ahead);
}

// Runs a thread's slice of the checks on an item's index data. The producers check the pages that they read, and a NaN
// partial poisons its whole block in the combine. So pages need no check here if the block is the whole sequence.
HEEDFUL_DEVICE bool has_bad_lookups(const DecodeCall& call, const DecodeItem& item, core::Slice slice) {
  const core::Problem& problem = call.problem;
  const core::Sequence& sequence = item.sequence;
  core::Fault fault = sequence.fault;
  if (!fault && core::has_lookups(problem)) {
    const bool producers_see_all = sequence.len_q <= call.schedule.packing.queries && !plan::reads_key_copy(problem);
    const core::VisibleKeys keys =
        producers_see_all ? core::VisibleKeys{} : core::sequence_keys(problem.rules, sequence.len_q, sequence.len_k);
    fault = core::check_lookups(problem, item.work.sequence, sequence, keys, slice);
  }
  record_fault(call.errors, fault);
  return static_cast<bool>(fault);
}

// A producer that has met a bad page calls this before it marks the tile's stage full.
HEEDFUL_DEVICE void poison(const DecodeCall& call, DecodeItem& item, const core::Fault& fault) {
  if (!fault) return;
  record_fault(call.errors, fault);
  item.work.poisoned = 1;
  __threadfence_block();
}

// A sequence's first item writes the empty output rows after its queries. `warps` divide those rows.
HEEDFUL_DEVICE void fill_empty_rows(const DecodeCall& call, const DecodeItem& item, core::Slice warps) {
  if (item.work.len_q == item.work.rows.count || item.work.first_query != 0 || item.split.first != 0) return;
  core::WorkItem work = item.work;
  work.poisoned = item.sequence.fault ? 1 : 0;
  const int vecs = core::ceil_div(call.problem.shape.dim_v, tile::kAccVecChannels);
#pragma unroll 1
  for (uint32_t query = work.len_q + warps.index; query < work.rows.count; query += warps.count) {
#pragma unroll 1
    for (int index = arch::lane(); index < call.schedule.packing.heads * vecs; index += arch::kWarpThreads) {
      const tile::Row row{.head = work.first_head + (index / vecs),
                          .out_token = work.rows.start + static_cast<int32_t>(query),
                          .live = false,
                          .stored = true};
      tile::RowOutput(call.problem, work, row, {}).store({}, index % vecs);
    }
  }
}

}  // namespace heedful::gpu
