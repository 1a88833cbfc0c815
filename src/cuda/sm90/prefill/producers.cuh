// The prefill kernel's producer warps. K and V each have their own, so that neither waits for the other's stage.
#pragma once

#include <type_traits>

#include "cuda/arch/tma.cuh"
#include "cuda/sm90/prefill/shared.cuh"
#include "cuda/tile/gather.cuh"

namespace heedful::sm90::prefill {

template <Config kConfig>
class Producer {
 public:
  HEEDFUL_DEVICE Producer(const Parameters& parameters, Shared<kConfig>& shared, bool has_keys)
      : parameters_(parameters), problem_(parameters.call.problem), shared_(shared), has_keys_(has_keys) {}

  // Where their tiles are alike, the two warps run the same code.
  HEEDFUL_DEVICE void run() {
    const auto keys = key_buffers();
    const auto values = value_buffers();
    if constexpr (std::is_same_v<decltype(keys), decltype(values)>) {
      fill(has_keys_ ? keys : values);
    } else {
      has_keys_ ? fill(keys) : fill(values);
    }
  }

 protected:
  static constexpr bool kTrims = kConfig.trims_boxes();

  // Only the size of kStored matters.
  template <class Tile, DType kStored>
  struct Buffers {
    Tile* tiles;
    StageBarriers* barriers;
    uint32_t stages;
  };

  template <DType kStored, class Tile, int kStages>
  static HEEDFUL_DEVICE Buffers<Tile, kStored> buffers_of(Tile (&tiles)[kStages], StageBarriers (&barriers)[kStages]) {
    return {tiles, barriers, kStages};
  }

  HEEDFUL_DEVICE auto key_buffers() const {
    if constexpr (kConfig.converts_keys()) {
      return buffers_of<DType::kE4M3>(shared_.fp8_k.at, shared_.fp8_k_barriers);
    } else {
      return buffers_of<kConfig.score_type()>(shared_.k, shared_.k_barriers);
    }
  }

  HEEDFUL_DEVICE auto value_buffers() const {
    if constexpr (kConfig.converts_values()) {
      return buffers_of<DType::kE4M3>(shared_.fp8_v.at, shared_.fp8_v_barriers);
    } else {
      return buffers_of<kConfig.type>(shared_.v, shared_.v_barriers);
    }
  }

  HEEDFUL_DEVICE const RaggedTensorMap& map() const { return has_keys_ ? parameters_.k_map : parameters_.v_map; }
  HEEDFUL_DEVICE bool reads_copy() const { return has_keys_ && plan::reads_key_copy(problem_); }

  // K has the same pages as V.
  HEEDFUL_DEVICE void report(core::WorkItem& item, const core::Fault& fault) const {
    if (!has_keys_) gpu::poison(parameters_.call, item, fault);
  }

  template <class Tile, DType kStored>
  HEEDFUL_DEVICE void fill(Buffers<Tile, kStored> buffers) {
    const LastPanel& last = has_keys_ ? parameters_.k_last : parameters_.v_last;
    if (!parameters_.gathers) {
      if (!kTrims || Tile::kPanels > 1) arch::prefetch_tensor_map(map().map);
      if constexpr (kTrims) {
        arch::prefetch_tensor_map(last.map);
        clear_trimmed_channels<kConfig, kConfig.tile_keys>(buffers.tiles, buffers.stages * kConfig.tile_keys, last);
      }
    }
    if (!wait_for_work<kConfig>(parameters_.call)) return;
    // This follows the wait, so that the kernel of the steps need not wait at all.
    if (!has_keys_) arch::pdl_launch_dependents();
    // Gathering and TMA have separate loops, since each needs all of the producer's registers.
    if (!arch::comes_first(!parameters_.gathers)) {
      return each_tile(buffers.stages,
                       [&](ItemOf<kConfig>& item, int iteration, int iterations, uint32_t stage, uint32_t phase) {
                         gather_rows<kStored>(buffers.tiles[stage], buffers.barriers[stage], phase, item.work,
                                              keys_of(item, iteration, iterations));
                       });
    }
    TileBoxes<kConfig.tile_keys, arch::Reuse::kLikely, Tile::kPanels <= 2 ? 4 : 2> boxes(
        map(), kTrims ? last.map : map().map, kTrims ? last.chunks : arch::kChunksPerPanelRow);
    each_tile(buffers.stages,
              [&](ItemOf<kConfig>& item, int iteration, int iterations, uint32_t stage, uint32_t phase) {
                core::WorkItem& work = item.work;
                if (boxes.advance(iteration)) {
                  report(work, boxes.look_up(problem_.batching, work, reads_copy(), iteration, iterations,
                                             [&](int own) { return keys_of(item, own, iterations); }));
                }
                StageBarriers& barriers = buffers.barriers[stage];
                const int32_t first_channel = has_keys_ || kConfig.dim < 256 ? 0 : arch::uniform(work.first_channel);
                barriers.empty.wait(phase ^ 1U);
                boxes.template load<kStored>(buffers.tiles[stage], barriers.full, first_channel, parameters_.cluster);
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
  template <class Load>
  HEEDFUL_DEVICE void each_tile(uint32_t stages, Load load, bool leads = true) {
    ItemReader<kConfig> reader;
    uint32_t stage = 0;
    uint32_t phase = 0;
    bool has_begun = false;
    for (ItemOf<kConfig>* item = reader.next(shared_); item != nullptr; item = reader.next(shared_)) {
      const int iterations = arch::uniform(item->tiles);
      if (!has_keys_ && leads && has_begun) prefetch_queries(item->work);
      has_begun = true;
#pragma unroll 1
      for (int iteration = 0; iteration < iterations; ++iteration) {
        if (has_keys_ && leads && iteration == max(iterations - kLookaheadTiles, 0) && arch::elect_one())
          shared_.item_wanted[item - shared_.items].arrive();
        bool reads_tensors = kConfig.general && !has_keys_;
        if constexpr (kConfig.sparse) {
          if (!has_keys_) {
            const auto visited = gpu::VisitedTiles::of(parameters_, *item);
            const gpu::Square square = visited.square_of(tile_of(*item, iteration, iterations));
            visited.prefetch_pattern(square);
            reads_tensors = reads_tensors && isnan(visited.uniform_bias(square));
          }
        }
        if (reads_tensors) prefetch_score_tensors(item->work, keys_of(*item, iteration, iterations));
        load(*item, iteration, iterations, stage, phase);
        stage = stage + 1 == stages ? 0 : stage + 1;
        if (stage == 0) phase ^= 1U;
      }
    }
  }

  // A Q buffer is free only at the last moment, so a prefetch into L2 hides DRAM's latency.
  HEEDFUL_DEVICE void prefetch_queries(const core::WorkItem& item) const {
    if (kConfig.query_buffers < 3 && arch::elect_one()) {
#pragma unroll 1
      for (int box = 0; box < kConfig.consumers * Shared<kConfig>::kQueryPanels; ++box) {
        const int consumer = box / Shared<kConfig>::kQueryPanels;
        if (!has_queries(parameters_, item, consumer)) break;
        const RaggedCoordinates corner = rows_box(parameters_, parameters_.q_map, item, consumer);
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
      const tile::WarpRows rows{parameters_.call.packing(), problem_.rules, m_tile_of(parameters_, index / kMTileRows),
                                0};
      const tile::Row row = rows.at(item, index % kMTileRows);
      tile::prefetch_scores<kConfig.tile_keys>(scoring.bias, item, row, keys);
      tile::prefetch_scores<kConfig.tile_keys>(scoring.mask, item, row, keys);
    }
  }

  template <DType kStored, class Tile>
  HEEDFUL_DEVICE void gather_rows(Tile& tile, StageBarriers& barriers, uint32_t phase, core::WorkItem& item,
                                  const core::KeyTile& keys) const {
    constexpr int kRowsAtOnce = kConfig.tile_keys % arch::kWarpThreads == 0 ? arch::kWarpThreads : 16;
    constexpr int kElementBytes = core::element_bytes(kStored);
    const tile::ByteRange bytes{has_keys_ ? 0 : item.first_channel * kElementBytes,
                                (has_keys_ ? problem_.shape.dim : problem_.shape.dim_v) * kElementBytes};
#pragma unroll 1
    for (int first_row = 0; first_row < kConfig.tile_keys; first_row += kRowsAtOnce) {
      const tile::GatheredRows<kRowsAtOnce> rows(problem_.batching, item, keys, first_row, reads_copy());
      report(item, rows.fault);
      if (first_row == 0) barriers.empty.wait(phase ^ 1U);
      rows.template copy<Tile>(has_keys_ ? problem_.k : problem_.v, item.kv_head, bytes, tile.address(first_row, 0));
    }
    arch::cp_async_wait_all();
    arch::fence_async_proxy();
    __syncwarp();
    if (arch::lane() == 0) barriers.full.arrive();
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  const bool has_keys_;  // or else values
};

}  // namespace heedful::sm90::prefill
