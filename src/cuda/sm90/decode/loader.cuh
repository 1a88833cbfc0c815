// A loader warp: every fourth tile, into stages that no other loader uses.
#pragma once

#include "cuda/sm90/decode/scheduler.cuh"
#include "cuda/tile/gather.cuh"

namespace heedful::sm90::decode {

template <Config kConfig>
HEEDFUL_DEVICE void load_tile(const core::Problem& problem, Shared<kConfig>& shared, const core::WorkItem& item,
                              const core::KeyTile& tile, RingCursor<kConfig.stages()> cursor) {
  using Rows = tile::GatheredRows<kConfig.tile_keys()>;
  constexpr int kElementBytes = kConfig.row_bytes() / kConfig.dim;
  // Before the wait, which hides the page table's latency.
  const Rows keys(problem.batching, problem.k, item, tile, 0, plan::reads_key_copy(problem));
  const Rows values(problem.batching, problem.v, item, tile, 0, false);
  Handover& handover = shared.tile_handover[cursor.slot()];
  handover.consumed.wait(cursor.parity() ^ 1U);
  keys.copy_into(shared.k[cursor.slot()], problem.shape.dim * kElementBytes);
  values.copy_into(shared.v[cursor.slot()], problem.shape.dim_v * kElementBytes);
  handover.loaded.arrive_after_copies();
}

// The first loader also schedules.
template <Config kConfig>
HEEDFUL_DEVICE void load_tiles(const Parameters& parameters, Shared<kConfig>& shared, bool bad_offsets, int loader) {
  static_assert(kConfig.stages() % kLoaderWarps == 0);
  Scheduler<kConfig> scheduler(parameters, shared, bad_offsets);
  RingCursor<kConfig.stages()> first_stage;
  for (ItemReader reader;; reader.close(shared)) {
    if (loader == 0) scheduler.publish_next();
    const Item* const item = reader.open(shared);
    if (item == nullptr) return arch::wait_for_copies();
    const core::TileRange tiles = item->tiles;
    for (int step = (loader - first_stage.steps) % kLoaderWarps; step < tiles.count; step += kLoaderWarps) {
      load_tile(parameters.problem, shared, item->work, item->work.tiles.at(tiles.first + step, kConfig.tile_keys()),
                first_stage.advanced(step));
    }
    first_stage.advance(tiles.count);
  }
}

}  // namespace heedful::sm90::decode
