// The prefill kernel's producer warps. K and V each have their own, so that neither waits for the other's stage.
#pragma once

#include "cuda/arch/tma.cuh"
#include "cuda/sm90/prefill/shared.cuh"
#include "cuda/tile/gather.cuh"

namespace heedful::sm90::prefill {

template <Config kConfig, bool kKeys>
class Producer {
 public:
  HEEDFUL_DEVICE Producer(const Parameters& parameters, Shared<kConfig>& shared)
      : parameters_(parameters), problem_(parameters.problem), shared_(shared) {}

  HEEDFUL_DEVICE void run() {
    if constexpr (kKeys && kConfig.converts_keys()) {
      fill(shared_.fp8_k.at, shared_.fp8_k_barriers);
    } else if constexpr (kKeys) {
      fill(shared_.k, shared_.k_barriers);
    } else if constexpr (kConfig.converts_values()) {
      fill(shared_.fp8_v.at, shared_.fp8_v_barriers);
    } else {
      fill(shared_.v, shared_.v_barriers);
    }
  }

 private:
  static constexpr bool kIs16Bit = kKeys ? kConfig.inputs == Inputs::k16Bit : !kConfig.converts_values();
  static constexpr DType kStoredType = kIs16Bit ? kConfig.type : DType::kE4M3;  // only its size matters

  HEEDFUL_DEVICE const RaggedTensorMap& map() const { return kKeys ? parameters_.k_map : parameters_.v_map; }
  HEEDFUL_DEVICE bool reads_copy() const { return kKeys && plan::reads_key_copy(problem_); }

  template <class Tile, int kStages>
  HEEDFUL_DEVICE void fill(Tile (&tiles)[kStages], StageBarriers (&stage_barriers)[kStages]) {
    if (!parameters_.gathers) arch::prefetch_tensor_map(map().map);
    arch::pdl_wait();
    ItemReader<kConfig> reader;
    PipelineState<kStages> stage;
    TileBoxes<kConfig.tile_keys, arch::Reuse::kLikely> boxes(map());
    for (const Item* item = reader.next(shared_); item != nullptr; item = reader.next(shared_)) {
      const core::WorkItem& work = item->work;
      const int iterations = arch::uniform(item->tiles);
      const int32_t first_channel = kKeys ? 0 : arch::uniform(work.first_channel);
      const auto keys_of = [&](int iteration) {
        return work.tiles.at(tile_of_iteration<kConfig>(iteration, iterations), kConfig.tile_keys);
      };
      for (int iteration = 0; iteration < iterations; ++iteration, stage.advance()) {
        if (kKeys && iteration == max(iterations - kLookaheadTiles, 0) && arch::lane() == 0)
          shared_.item_wanted[item - shared_.items].arrive();
        if (kConfig.general && !kKeys) prefetch_score_tensors(work, keys_of(iteration));
        StageBarriers& barriers = stage_barriers[stage.index()];
        if (parameters_.gathers) {
          gather_rows(tiles[stage.index()], barriers, stage.phase(), work, keys_of(iteration));
          continue;
        }
        // The scheduler has checked the pages, and a poisoned item has no keys.
        boxes.advance(problem_.batching, work, reads_copy(), iteration, iterations, keys_of);
        barriers.empty.wait(stage.phase() ^ 1U);
        boxes.template load<kStoredType>(tiles[stage.index()], barriers.full, first_channel, parameters_.cluster);
      }
    }
  }

  // The consumers read the bias and mask straight into registers, and cannot afford DRAM's latency.
  HEEDFUL_DEVICE void prefetch_score_tensors(const core::WorkItem& item, const core::KeyTile& keys) const {
    const core::Scoring& scoring = problem_.scoring;
    if (!scoring.bias && !scoring.mask) return;
#pragma unroll 1
    for (int index = arch::lane(); index < kConfig.consumers * kMTileRows; index += arch::kWarpThreads) {
      const tile::WarpRows rows{parameters_.packing, problem_.rules, m_tile_of<kConfig>(index / kMTileRows), 0};
      const tile::Row row = rows.at(item, index % kMTileRows);
      tile::prefetch_scores<kConfig.tile_keys>(scoring.bias, item, row, keys);
      tile::prefetch_scores<kConfig.tile_keys>(scoring.mask, item, row, keys);
    }
  }

  template <class Tile>
  HEEDFUL_DEVICE void gather_rows(Tile& tile, StageBarriers& barriers, uint32_t phase, const core::WorkItem& item,
                                  const core::KeyTile& keys) const {
    constexpr int kRowsAtOnce = kConfig.tile_keys % arch::kWarpThreads == 0 ? arch::kWarpThreads : 16;
    constexpr int kElementBytes = core::element_bytes(kStoredType);
    const tile::ByteRange bytes{kKeys ? 0 : item.first_channel * kElementBytes,
                                (kKeys ? problem_.shape.dim : problem_.shape.dim_v) * kElementBytes};
#pragma unroll 1
    for (int first_row = 0; first_row < kConfig.tile_keys; first_row += kRowsAtOnce) {
      const tile::GatheredRows<kRowsAtOnce> rows(problem_.batching, item, keys, first_row, reads_copy());
      if (first_row == 0) barriers.empty.wait(phase ^ 1U);
      rows.template copy<Tile>(kKeys ? problem_.k : problem_.v, item.kv_head, bytes, tile.address(first_row, 0));
    }
    arch::cp_async_wait_all();
    arch::fence_async_proxy();
    __syncwarp();
    if (arch::lane() == 0) barriers.full.arrive();
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
};

}  // namespace heedful::sm90::prefill
