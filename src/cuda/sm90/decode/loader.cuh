// A loader warp: every fourth tile, into stages that no other loader uses.
#pragma once

#include "cuda/sm90/decode/scheduler.cuh"
#include "cuda/tile/gather.cuh"

namespace heedful::sm90::decode {

template <Config kConfig>
HEEDFUL_DEVICE void load_tile(const Parameters& parameters, Shared<kConfig>& shared, const core::WorkItem& item,
                              const core::KeyTile& keys, RingCursor<kConfig.stages()> cursor) {
  const core::Problem& problem = parameters.problem;
  using Rows = tile::GatheredRows<kConfig.tile_keys()>;
  constexpr int kElementBytes = kConfig.row_bytes() / kConfig.dim;
  // Before the wait, which hides the page table's latency.
  const Rows values(problem.batching, item, keys, 0, false);
  const Rows key_rows = plan::reads_key_copy(problem) ? Rows(problem.batching, item, keys, 0, true) : values;
  Handover& handover = shared.tile_handover[cursor.slot()];
  handover.consumed.wait(cursor.parity() ^ 1U);
  if (parameters.predecessor == Predecessor::kAppend) arch::wait_for_earlier_kernels();
  using Tile = typename Shared<kConfig>::Tile;
  key_rows.template copy<Tile>(problem.k, item.kv_head, {0, problem.shape.dim * kElementBytes},
                               shared.k[cursor.slot()].address());
  values.template copy<Tile>(problem.v, item.kv_head, {0, problem.shape.dim_v * kElementBytes},
                             shared.v[cursor.slot()].address());
  handover.loaded.arrive_after_copies();
}

// The first loader also schedules: the first item at once, and each later one while it would only wait for a stage.
template <Config kConfig>
HEEDFUL_DEVICE void load_tiles(const Parameters& parameters, Shared<kConfig>& shared, bool bad_offsets, int loader) {
  constexpr int kStages = kConfig.stages();
  static_assert(kStages % kLoaderWarps == 0);
  Scheduler<kConfig> scheduler(parameters, shared, bad_offsets);
  RingCursor<kStages> first_stage;
  ItemReader reader;
  const Item* item = nullptr;
  core::TileRange tiles{};
  int step = 0;
  bool schedules = loader == 0;
  while (true) {
    if (schedules && step >= min(kStages, tiles.count)) {
      scheduler.publish_next();
      schedules = false;
    }
    if (step < tiles.count) {
      load_tile(parameters, shared, item->work, item->work.tiles.at(tiles.first + step, kConfig.tile_keys()),
                first_stage.advanced(step));
      step += kLoaderWarps;
      continue;
    }
    if (item != nullptr) reader.close(shared);
    item = reader.open(shared);
    if (item == nullptr) return arch::wait_for_copies();
    first_stage = first_stage.advanced(tiles.count);
    tiles = item->tiles;
    step = (loader - first_stage.steps) % kLoaderWarps;
    schedules = loader == 0;
  }
}

}  // namespace heedful::sm90::decode
