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
      : parameters_(parameters), problem_(parameters.call.problem), shared_(shared) {}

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

 protected:
  static constexpr bool kIs16Bit = kKeys ? kConfig.inputs == Inputs::k16Bit : !kConfig.converts_values();
  static constexpr DType kStoredType = kIs16Bit ? kConfig.type : DType::kE4M3;  // only its size matters

  HEEDFUL_DEVICE const RaggedTensorMap& map() const { return kKeys ? parameters_.k_map : parameters_.v_map; }
  HEEDFUL_DEVICE bool reads_copy() const { return kKeys && plan::reads_key_copy(problem_); }

  // K has the same pages as V.
  HEEDFUL_DEVICE void report(core::WorkItem& item, const core::Fault& fault) const {
    if (!kKeys) gpu::poison(parameters_.call, item, fault);
  }

  template <class Tile, int kStages>
  HEEDFUL_DEVICE void fill(Tile (&tiles)[kStages], StageBarriers (&stage_barriers)[kStages]) {
    if (!parameters_.gathers) arch::prefetch_tensor_map(map().map);
    arch::pdl_wait();
    // This follows the wait, so that the kernel of the steps need not wait at all.
    if (!kKeys) arch::pdl_launch_dependents();
    // Gathering and TMA have separate loops, since each needs all of the producer's registers.
    if (parameters_.gathers) {
      return each_tile<kStages>(
          [&](ItemOf<kConfig>& item, int iteration, int iterations, PipelineState<kStages> stage) {
            gather_rows(tiles[stage.index()], stage_barriers[stage.index()], stage.phase(), item.work,
                        keys_of(item, iteration, iterations));
          });
    }
    TileBoxes<kConfig.tile_keys, arch::Reuse::kLikely, Tile::kPanels <= 2 ? 4 : 2> boxes(map());
    each_tile<kStages>([&](ItemOf<kConfig>& item, int iteration, int iterations, PipelineState<kStages> stage) {
      core::WorkItem& work = item.work;
      if (boxes.advance(iteration)) {
        report(work, boxes.look_up(problem_.batching, work, reads_copy(), iteration, iterations,
                                   [&](int own) { return keys_of(item, own, iterations); }));
      }
      StageBarriers& barriers = stage_barriers[stage.index()];
      const int32_t first_channel = kKeys || kConfig.dim < 256 ? 0 : arch::uniform(work.first_channel);
      barriers.empty.wait(stage.phase() ^ 1U);
      boxes.template load<kStoredType>(tiles[stage.index()], barriers.full, first_channel, parameters_.cluster);
    });
  }

  static HEEDFUL_DEVICE core::KeyTile tile_of(const Item& item, int iteration, int iterations) {
    const core::KeyTiles& tiles = item.work.tiles;
    const int index = tile_of_iteration<kConfig>(iteration, iterations);
    return kConfig.general ? tiles.at(index, kConfig.tile_keys) : tiles.window.at(index, kConfig.tile_keys);
  }

  HEEDFUL_DEVICE core::KeyTile keys_of(const ItemOf<kConfig>& item, int iteration, int iterations) const {
    const core::KeyTile tile = tile_of(item, iteration, iterations);
    if constexpr (kConfig.sparse) return gpu::VisitedTiles::of(parameters_, item).place(tile);
    return tile;
  }

  // Of several warps that load one tensor, only one `leads`: it asks for items or prefetches queries.
  template <int kStages, class Load>
  HEEDFUL_DEVICE void each_tile(Load load, bool leads = true) {
    ItemReader<kConfig> reader;
    PipelineState<kStages> stage;
    bool has_begun = false;
    for (ItemOf<kConfig>* item = reader.next(shared_); item != nullptr; item = reader.next(shared_)) {
      const int iterations = arch::uniform(item->tiles);
      if (!kKeys && leads && has_begun) prefetch_queries(item->work);
      has_begun = true;
#pragma unroll 1
      for (int iteration = 0; iteration < iterations; ++iteration, stage.advance()) {
        if (kKeys && leads && iteration == max(iterations - kLookaheadTiles, 0) && arch::elect_one())
          shared_.item_wanted[item - shared_.items].arrive();
        bool reads_tensors = kConfig.general && !kKeys;
        if constexpr (kConfig.sparse && !kKeys) {
          const auto visited = gpu::VisitedTiles::of(parameters_, *item);
          const gpu::Square square = visited.square_of(tile_of(*item, iteration, iterations));
          visited.prefetch_pattern(square);
          reads_tensors = reads_tensors && isnan(visited.uniform_bias(square));
        }
        if (reads_tensors) prefetch_score_tensors(item->work, keys_of(*item, iteration, iterations));
        load(*item, iteration, iterations, stage);
      }
    }
  }

  // A Q buffer is free only at the last moment, so a prefetch into L2 hides DRAM's latency.
  HEEDFUL_DEVICE void prefetch_queries(const core::WorkItem& item) const {
    if (kConfig.query_buffers < 3 && arch::elect_one()) {
#pragma unroll 1
      for (int box = 0; box < kConfig.consumers * Shared<kConfig>::kQueryPanels; ++box) {
        const int consumer = box / Shared<kConfig>::kQueryPanels;
        if (!has_queries<kConfig>(parameters_, item, consumer)) break;
        const RaggedCoordinates corner = rows_box<kConfig>(parameters_, parameters_.q_map, item, consumer);
        arch::tma_prefetch(parameters_.q_map.map,
                           panel_coordinates<kConfig.score_type()>(corner, box % Shared<kConfig>::kQueryPanels));
      }
    }
    __syncwarp();
  }

  // The consumers read the bias and mask straight into registers, and cannot afford DRAM's latency.
  HEEDFUL_DEVICE void prefetch_score_tensors(const core::WorkItem& item, const core::KeyTile& keys) const {
    const core::Scoring& scoring = problem_.scoring;
    if (!scoring.bias && !scoring.mask) return;
#pragma unroll 1
    for (int index = arch::lane(); index < kConfig.consumers * kMTileRows; index += arch::kWarpThreads) {
      const tile::WarpRows rows{parameters_.call.packing(), problem_.rules, m_tile_of<kConfig>(index / kMTileRows), 0};
      const tile::Row row = rows.at(item, index % kMTileRows);
      tile::prefetch_scores<kConfig.tile_keys>(scoring.bias, item, row, keys);
      tile::prefetch_scores<kConfig.tile_keys>(scoring.mask, item, row, keys);
    }
  }

  template <class Tile>
  HEEDFUL_DEVICE void gather_rows(Tile& tile, StageBarriers& barriers, uint32_t phase, core::WorkItem& item,
                                  const core::KeyTile& keys) const {
    constexpr int kRowsAtOnce = kConfig.tile_keys % arch::kWarpThreads == 0 ? arch::kWarpThreads : 16;
    constexpr int kElementBytes = core::element_bytes(kStoredType);
    const tile::ByteRange bytes{kKeys ? 0 : item.first_channel * kElementBytes,
                                (kKeys ? problem_.shape.dim : problem_.shape.dim_v) * kElementBytes};
#pragma unroll 1
    for (int first_row = 0; first_row < kConfig.tile_keys; first_row += kRowsAtOnce) {
      const tile::GatheredRows<kRowsAtOnce> rows(problem_.batching, item, keys, first_row, reads_copy());
      report(item, rows.fault);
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
