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
  static constexpr bool kIsWide = kKeys ? kConfig.inputs == Inputs::k16Bit : !kConfig.widens_values();
  static constexpr DType kStoredType = kIsWide ? kConfig.type : DType::kE4M3;  // by size

  HEEDFUL_DEVICE const RowMap& map() const { return kKeys ? parameters_.k_map : parameters_.v_map; }
  HEEDFUL_DEVICE bool reads_copy() const { return kKeys && plan::reads_key_copy(problem_); }

  template <class Tile, int kStages>
  HEEDFUL_DEVICE void fill(Tile (&tiles)[kStages], Handover (&handovers)[kStages]) {
    if (!parameters_.gathers) arch::prefetch_tensor_map(map().map);
    arch::wait_for_earlier_kernels();
    ItemReader<kConfig> reader;
    RingCursor<kStages> cursor;
    TileBoxes<kConfig.tile_keys, arch::Reuse::kLikely> boxes(map());
    for (const Item* item = reader.next(shared_); item != nullptr; item = reader.next(shared_)) {
      const core::WorkItem& work = item->work;
      const int turns = arch::uniform(item->tiles);
      const int32_t first_channel = kKeys ? 0 : arch::uniform(work.first_channel);
      const auto keys_of = [&](int turn) {
        return work.tiles.at(tile_in_turn<kConfig>(turn, turns), kConfig.tile_keys);
      };
      for (int turn = 0; turn < turns; ++turn, cursor.advance()) {
        if (kKeys && turn == max(turns - kNoticeTiles, 0) && arch::lane() == 0)
          shared_.item_wanted[item - shared_.items].arrive();
        if (kConfig.general && !kKeys) prefetch_score_tensors(work, keys_of(turn));
        Handover& handover = handovers[cursor.slot()];
        if (parameters_.gathers) {
          gather_rows(tiles[cursor.slot()], handover, cursor.parity(), work, keys_of(turn));
          continue;
        }
        // The scheduler has checked the pages: a spoiled item has no keys.
        boxes.advance(problem_.batching, work, reads_copy(), turn, turns, keys_of);
        handover.consumed.wait(cursor.parity() ^ 1U);
        boxes.template load<kStoredType>(tiles[cursor.slot()], handover.loaded, first_channel, parameters_.cluster);
      }
    }
  }

  // The consumers read these straight into registers, and cannot afford the trip to DRAM.
  HEEDFUL_DEVICE void prefetch_score_tensors(const core::WorkItem& item, const core::KeyTile& keys) const {
    const core::Scoring& scoring = problem_.scoring;
    if (!scoring.bias && !scoring.mask) return;
#pragma unroll 1
    for (int index = arch::lane(); index < kConfig.consumers * kSlabRows; index += arch::kWarpThreads) {
      const tile::WarpRows rows{parameters_.packing, problem_.rules, slab_of<kConfig>(index / kSlabRows), 0};
      const tile::Row row = rows.at(item, index % kSlabRows);
      tile::prefetch_scores<kConfig.tile_keys>(scoring.bias, item, row, keys);
      tile::prefetch_scores<kConfig.tile_keys>(scoring.mask, item, row, keys);
    }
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
