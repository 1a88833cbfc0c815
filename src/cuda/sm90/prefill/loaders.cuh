// The loader warps. K and V each have their own, so that neither waits for the other's buffer.
#pragma once

#include "cuda/arch/tma.cuh"
#include "cuda/sm90/prefill/shared.cuh"
#include "cuda/tile/gather.cuh"

namespace heedful::sm90::prefill {

template <Config kConfig, bool kKeys>
class Loader {
 public:
  HEEDFUL_DEVICE Loader(const Parameters& parameters, Shared<kConfig>& shared)
      : parameters_(parameters), problem_(parameters.problem), shared_(shared) {}

  HEEDFUL_DEVICE void run() {
    if constexpr (kKeys && kConfig.widens_keys()) {
      fill(shared_.narrow_k.at, shared_.narrow_k_handover);
    } else if constexpr (kKeys) {
      fill(shared_.k, shared_.k_handover);
    } else if constexpr (kConfig.widens_values()) {
      fill(shared_.narrow_v.at, shared_.narrow_v_handover);
    } else {
      fill(shared_.v, shared_.v_handover);
    }
  }

 private:
  static constexpr DType kStoredType = kConfig.inputs == Inputs::k16Bit ? kConfig.type : DType::kE4M3;  // by size
  // Enough to hide the scheduler's work. Drawing no earlier than needed is what makes longest-first end level.
  static constexpr int kNoticeTiles = 3;

  HEEDFUL_DEVICE const RowMap& map() const { return kKeys ? parameters_.k_map : parameters_.v_map; }
  HEEDFUL_DEVICE bool reads_copy() const { return kKeys && plan::reads_key_copy(problem_); }

  template <class Tile, int kStages>
  HEEDFUL_DEVICE void fill(Tile (&tiles)[kStages], Handover (&handovers)[kStages]) {
    if (!parameters_.gathers) arch::prefetch_tensor_map(map().map);
    arch::wait_for_earlier_kernels();
    ItemReader reader;
    RingCursor<kStages> cursor;
    for (const Item* item = reader.next(shared_); item != nullptr; item = reader.next(shared_)) {
      const int count = arch::uniform(item->tiles);
      for (int index = 0; index < count; ++index, cursor.advance()) {
        if (kKeys && index == max(count - kNoticeTiles, 0) && arch::lane() == 0) shared_.item_wanted.arrive();
        const core::KeyTile keys = item->work.tiles.at(index, kConfig.tile_keys);
        if (parameters_.gathers) {
          gather_rows(tiles[cursor.slot()], handovers[cursor.slot()], cursor.parity(), item->work, keys);
        } else {
          load_boxes(tiles[cursor.slot()], handovers[cursor.slot()], cursor.parity(), item->work, keys);
        }
      }
    }
  }

  // The box that starts at `column` of a tile. The scheduler has checked the pages: a spoiled item has no keys.
  HEEDFUL_DEVICE RowCorner locate_box(const core::WorkItem& item, const core::KeyTile& keys, int column) const {
    const int32_t low = max(keys.keys.begin - keys.first_key - column, 0);
    const int32_t high = min(keys.keys.end - keys.first_key - column, map().box_tokens);
    core::CachePlace place;
    if (low < high && column < kConfig.tile_keys) {
      place = plan::locate_key(problem_.batching, item, keys.first_key + column, reads_copy());
    }
    return map().corner(place, item.kv_head, low, high);
  }

  // The blocks of a pair take alternate boxes.
  template <class Tile>
  HEEDFUL_DEVICE void load_boxes(Tile& tile, Handover& handover, uint32_t parity, const core::WorkItem& item,
                                 const core::KeyTile& keys) const {
    const int first_column = arch::cluster_rank() * map().box_tokens;
    const int step = parameters_.cluster * map().box_tokens;
    // A box to each lane, and before the wait, which hides the page table's latency.
    const RowCorner own = locate_box(item, keys, first_column + (arch::lane() * step));
    const int32_t first_channel = kKeys ? 0 : arch::uniform(item.first_channel);
    const int32_t head = arch::uniform(item.kv_head);
    handover.consumed.wait(parity ^ 1U);
    if (arch::lane() == 0) handover.loaded.arrive_expecting(sizeof(Tile));
#pragma unroll 1
    for (int box = 0, column = first_column; column < kConfig.tile_keys; ++box, column += step) {
      const auto of_box = [&](int32_t value) { return __shfl_sync(arch::kAllLanes, value, box); };
      const RowCorner corner{head, of_box(own.row), of_box(own.slide), of_box(own.wrap)};
      if (!arch::elect_one()) continue;
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const uint32_t destination = tile.address() + (panel * Tile::kPanelBytes) + (column * arch::kPanelRowBytes);
        const arch::BoxCorner source = panel_corner<kStoredType>(corner, panel, first_channel);
        if (parameters_.cluster > 1) {
          arch::load_box_into_pair(destination, map().map, source, handover.loaded);
        } else {
          arch::load_box(destination, map().map, source, handover.loaded);
        }
      }
    }
    __syncwarp();
  }

  template <class Tile>
  HEEDFUL_DEVICE void gather_rows(Tile& tile, Handover& handover, uint32_t parity, const core::WorkItem& item,
                                  const core::KeyTile& keys) const {
    constexpr int kRowsAtOnce = kConfig.tile_keys % arch::kWarpThreads == 0 ? arch::kWarpThreads : 16;
    constexpr int kElementBytes = core::element_bytes(kStoredType);
    const tile::ByteRange bytes{kKeys ? 0 : item.first_channel * kElementBytes,
                                (kKeys ? problem_.shape.dim : problem_.shape.dim_v) * kElementBytes};
#pragma unroll 1
    for (int first_row = 0; first_row < kConfig.tile_keys; first_row += kRowsAtOnce) {
      const tile::GatheredRows<kRowsAtOnce> rows(problem_.batching, item, keys, first_row, reads_copy());
      if (first_row == 0) handover.consumed.wait(parity ^ 1U);
      rows.template copy<Tile>(kKeys ? problem_.k : problem_.v, item.kv_head, bytes, tile.address(first_row, 0));
    }
    arch::wait_for_copies();
    arch::fence_async_proxy();
    __syncwarp();
    if (arch::lane() == 0) handover.loaded.arrive();
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
};

}  // namespace heedful::sm90::prefill
