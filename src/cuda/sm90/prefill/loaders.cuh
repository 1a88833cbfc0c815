// The loader warps. Q, K and V each have their own, so that none waits for another's buffer.
#pragma once

#include "cuda/arch/tma.cuh"
#include "cuda/sm90/prefill/shared.cuh"
#include "cuda/sm90/row_map.hpp"
#include "plan/key_copy.hpp"

namespace heedful::sm90::prefill {

template <Config kConfig>
HEEDFUL_DEVICE arch::BoxCorner panel_corner(const RowCorner& corner, int panel, int32_t first_channel = 0) {
  constexpr int kPanelChannels = arch::kPanelRowBytes / Shared<kConfig>::kElementBytes;
  return {{first_channel + (panel * kPanelChannels), corner.head, corner.row, corner.slide, corner.wrap}};
}

template <Config kConfig>
HEEDFUL_DEVICE void load_queries(const Parameters& parameters, Shared<kConfig>& shared) {
  using QueryTile = typename Shared<kConfig>::QueryTile;
  const core::RowPacking& packing = parameters.packing;
  const auto corner_of = [&](const core::WorkItem& item, int consumer) {
    const int32_t before = ((arch::cluster_rank() * kConfig.consumers) + consumer) * packing.queries;
    const int32_t live = item.len_k == 0 ? 0 : min(item.len_q - item.first_query - before, packing.queries);
    const int32_t token = item.rows.start + item.first_query + (live > 0 ? before : 0);
    return parameters.q_map.corner({item.rows.outer, token}, item.first_head, 0, live);
  };

  arch::prefetch_tensor_map(parameters.q_map.map);
  arch::wait_for_earlier_kernels();
  ItemReader reader;
  RingCursor<1> cursor;
  for (const core::WorkItem* item = reader.next(shared); item != nullptr; item = reader.next(shared)) {
    if (arch::elect_one()) {
      // A buffer that QK reads is free only at the last moment, so the trip to DRAM must come before.
      if constexpr (!kConfig.query_in_registers) {
#pragma unroll 1
        for (int box = 0; box < kConfig.consumers * QueryTile::kPanels; ++box) {
          const RowCorner corner = corner_of(*item, box / QueryTile::kPanels);
          arch::prefetch_box_to_l2(parameters.q_map.map, panel_corner<kConfig>(corner, box % QueryTile::kPanels));
        }
      }
#pragma unroll 1
      for (int consumer = 0; consumer < kConfig.consumers; ++consumer) {
        const RowCorner corner = corner_of(*item, consumer);
        Handover& handover = shared.q_handover[consumer];
        handover.consumed.wait(cursor.parity() ^ 1U);
        handover.loaded.arrive_expecting(packing.queries * packing.heads * QueryTile::kPanels * arch::kPanelRowBytes);
#pragma unroll
        for (int panel = 0; panel < QueryTile::kPanels; ++panel) {
          arch::load_box(shared.q[consumer].address() + (panel * QueryTile::kPanelBytes), parameters.q_map.map,
                         panel_corner<kConfig>(corner, panel), handover.loaded);
        }
      }
    }
    __syncwarp();
    cursor.advance();
  }
}

// The box that starts at `column` of a tile.
HEEDFUL_DEVICE RowCorner locate_box(const core::Batching& batching, const RowMap& map, const core::WorkItem& item,
                                    const core::KeyTile& tile, int column, bool in_copy) {
  const int32_t low = max(tile.keys.begin - tile.first_key - column, 0);
  const int32_t high = min(tile.keys.end - tile.first_key - column, map.box_tokens);
  // The scheduler has checked the pages: a spoiled item has no keys.
  core::CachePlace place;
  if (low < high) place = plan::locate_key(batching, item, tile.first_key + column, in_copy);
  return map.corner(place, item.kv_head, low, high);
}

// Loads K or V. Each lane takes a box of the tile, and the blocks of a pair take alternate boxes.
template <bool kKeys, Config kConfig, class Buffer>
HEEDFUL_DEVICE void load_tiles(const Parameters& parameters, Shared<kConfig>& shared, const RowMap& map,
                               Buffer (&buffers)[kConfig.stages], Handover (&handovers)[kConfig.stages]) {
  const int first_column = ((arch::lane() * parameters.cluster) + arch::cluster_rank()) * map.box_tokens;
  const int column_step = arch::kWarpThreads * parameters.cluster * map.box_tokens;

  arch::prefetch_tensor_map(map.map);
  arch::wait_for_earlier_kernels();
  ItemReader reader;
  RingCursor<kConfig.stages> cursor;
  for (const core::WorkItem* item = reader.next(shared); item != nullptr; item = reader.next(shared)) {
    const int tiles = item->tiles.count();
    for (int index = 0; index < tiles; ++index, cursor.advance()) {
      if (kKeys && index == tiles - 1 && arch::lane() == 0) shared.item_wanted.arrive();
      const core::KeyTile tile = item->tiles.at(index, kConfig.tile_keys);
      Handover& handover = handovers[cursor.slot()];
      for (int column = first_column; column < kConfig.tile_keys; column += column_step) {
        // Before the wait, which hides the page table's latency.
        const RowCorner corner = locate_box(parameters.problem.batching, map, *item, tile, column,
                                            kKeys && plan::reads_key_copy(parameters.problem));
        if (column == first_column) {
          handover.consumed.wait(cursor.parity() ^ 1U);
          if (arch::lane() == 0) handover.loaded.arrive_expecting(sizeof(Buffer));
        }
        const uint32_t destination = buffers[cursor.slot()].address() + (column * arch::kPanelRowBytes);
#pragma unroll
        for (int panel = 0; panel < Buffer::kPanels; ++panel) {
          const uint32_t panel_destination = destination + (panel * Buffer::kPanelBytes);
          const arch::BoxCorner source = panel_corner<kConfig>(corner, panel, kKeys ? 0 : item->first_channel);
          if (parameters.cluster > 1) {
            arch::load_box_into_pair(panel_destination, map.map, source, handover.loaded);
          } else {
            arch::load_box(panel_destination, map.map, source, handover.loaded);
          }
        }
      }
      __syncwarp();
    }
  }
}

}  // namespace heedful::sm90::prefill
