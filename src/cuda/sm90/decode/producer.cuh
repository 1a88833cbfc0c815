// The decode kernel's producer warps. Each gathers K and V for every fourth step of an item (teams.cuh defines a step),
// into stages that no other producer uses.
#pragma once

#include "cuda/sm90/decode/shared.cuh"
#include "cuda/tile/gather.cuh"

namespace heedful::sm90::decode {

template <Config kConfig>
HEEDFUL_DEVICE void load_tile(const gpu::DecodeCall& call, Shared<kConfig>& shared, gpu::DecodeItem& item, int step,
                              PipelineState<kConfig.stages()> stage) {
  using Rows = tile::GatheredRows<kConfig.tile_keys()>;
  using Tile = typename Shared<kConfig>::Tile;
  constexpr int kElementBytes = kConfig.row_bytes() / kConfig.dim;
  const core::Problem& problem = call.problem;
  const core::WorkItem& work = item.work;
  const auto [index, kv_head] = gpu::Step::of(call.schedule, work, step);
  const core::KeyTile keys = work.tiles.at(item.tiles.first + index, kConfig.tile_keys());
  // The page table is read before the wait for the stage, which hides its latency.
  const Rows values(problem.batching, work, keys, 0, false);
  const Rows key_rows = plan::reads_key_copy(problem) ? Rows(problem.batching, work, keys, 0, true) : values;
  gpu::poison(call, item, values.fault);
  const arch::Reuse reuse = gpu::reuse_of(call, work);
  StageBarriers& barriers = shared.tile_barriers[stage.index()];
  barriers.empty.wait(stage.phase() ^ 1U);
  if (call.predecessor == gpu::Predecessor::kAppend) arch::pdl_wait();
  const auto copy = [&](const Rows& rows, const core::HeadTensor& tensor, int32_t dim, Tile& tile) {
    // More loads in flight would only queue up, unfairly among the SMs, and delay every other read.
    arch::cp_async_wait<1>();
    rows.template copy<Tile>(tensor, kv_head, {0, dim * kElementBytes}, tile.address(), reuse);
    arch::cp_async_commit();
  };
  copy(key_rows, problem.k, problem.shape.dim, shared.k[stage.index()]);
  copy(values, problem.v, problem.shape.dim_v, shared.v[stage.index()]);
  barriers.full.arrive_after_cp_async();
  tile::prefetch_pages(problem.batching, work, keys, kConfig.stages() * kConfig.tile_keys());
}

// Producer 0 also makes each item after the first, at a time when it would only be waiting for a stage.
template <Config kConfig>
HEEDFUL_DEVICE void load_tiles(const gpu::DecodeCall& call, Shared<kConfig>& shared, int producer) {
  constexpr int kStages = kConfig.stages();
  static_assert(kStages % kProducerWarps == 0);
  PipelineState<kStages> first_stage;
  ItemQueue::State published{1};
  ItemQueue::State opened;
  gpu::DecodeItem* item = nullptr;
  int steps = 0;
  int step = 0;
  bool schedules = false;
  while (true) {
    if (schedules && step >= min(kStages, steps)) {
      shared.items.publish(published, [&](gpu::DecodeItem& next) { shared.make_next_item(call, next); });
      gpu::prefetch_start(call, shared.items.items[published.index()], kConfig.tile_keys());
      published.advance();
      schedules = false;
    }
    if (step < steps) {
      if (kConfig.appends() && item->tiles.first + step >= item->sequence.used_slots / kConfig.tile_keys()) {
        shared.appended[opened.index()].wait(opened.phase());
      }
      load_tile(call, shared, *item, step, first_stage.advanced(step));
      step += kProducerWarps;
      continue;
    }
    if (item != nullptr) shared.items.close(opened);
    item = shared.items.open(opened);
    if (item == nullptr) return arch::cp_async_wait_all();
    first_stage = first_stage.advanced(steps);
    steps = item->tiles.count << call.schedule.log_kv_heads;
    step = (producer - first_stage.steps) % kProducerWarps;
    schedules = producer == 0;
  }
}

}  // namespace heedful::sm90::decode
