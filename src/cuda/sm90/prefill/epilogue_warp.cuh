// The prefill kernel's epilogue warp. It loads each item's Q, and stores an earlier item's LSE and staged output.
#pragma once

#include "cuda/arch/tma.cuh"
#include "cuda/sm90/prefill/shared.cuh"
#include "cuda/tile/channels.cuh"
#include "cuda/tile/output.cuh"

namespace heedful::sm90::prefill {

template <Config kConfig>
class EpilogueWarp {
 public:
  HEEDFUL_DEVICE EpilogueWarp(const Parameters& parameters, Shared<kConfig>& shared)
      : parameters_(parameters), problem_(parameters.call.problem), shared_(shared) {}

  HEEDFUL_DEVICE void run() {
    arch::prefetch_tensor_map(query_map(0));
    if (kTrims && kQueryPanels > 1) arch::prefetch_tensor_map(query_map(1));
    if (kConfig.stages_output() && parameters_.output_in_chunks) arch::prefetch_tensor_map(parameters_.out_map.map);
    if (!wait_for_work<kConfig>(parameters_.call)) return;
    ItemReader<kConfig> reader;
    const Item* unstored[kLag] = {};  // the oldest first
    bool has_more = true;
    do {
      const Item* const item = has_more ? load_next(reader) : nullptr;
      has_more = item != nullptr;
      if (unstored[0] != nullptr) store_rows(*unstored[0]);
      buffer_.advance();
      unstored[0] = unstored[kLag - 1];
      unstored[kLag - 1] = item;
    } while (has_more || unstored[0] != nullptr);
  }

 private:
  using QueryTile = typename Shared<kConfig>::QueryTile;
  static constexpr int kQueryPanels = Shared<kConfig>::kQueryPanels;
  static constexpr int kLag = kConfig.output_lag();
  static_assert(kLag <= 2);
  static constexpr bool kTrims = kConfig.trims_boxes();

  HEEDFUL_DEVICE const gpu::TensorMap& query_map(int panel) const {
    return kTrims && panel + 1 == kQueryPanels ? parameters_.q_last.map : parameters_.q_map.map;
  }

  HEEDFUL_DEVICE const Item* load_next(ItemReader<kConfig>& reader) {
    const Item* const item = reader.next(shared_);
    if (item != nullptr && problem_.rotary) prefetch_rotary_tables(item->work);
#pragma unroll 1
    for (int consumer = 0; consumer < kConfig.consumers; ++consumer) load_queries(item, consumer);
    return item;
  }

  HEEDFUL_DEVICE tile::WarpRows rows_of(int consumer) const {
    return {parameters_.call.packing(), problem_.rules, m_tile_of(parameters_, consumer), 0};
  }

  HEEDFUL_DEVICE int used_rows() const { return parameters_.call.packing().heads * parameters_.call.packing().queries; }

  // The rows that TMA does not load must be zero. A warp's rows vote on the optimistic softmax, so what an earlier item
  // left there would change the output's bits, and a NaN would slow every tile down.
  HEEDFUL_DEVICE void clear_rows_from(int first_row, QueryTile& tile) const {
    constexpr int kRowsAtOnce = arch::kWarpThreads / arch::kChunksPerPanelRow;
    const uint32_t own = tile.address() + (arch::lane() % arch::kChunksPerPanelRow * arch::kChunkBytes);
#pragma unroll 1
    for (int row = first_row + (arch::lane() / arch::kChunksPerPanelRow); row < kMTileRows; row += kRowsAtOnce) {
#pragma unroll
      for (int panel = 0; panel < kQueryPanels; ++panel) {
        arch::store_chunk(own + (row * arch::kPanelRowBytes) + (panel * QueryTile::kPanelBytes), {});
      }
    }
    arch::fence_async_proxy();
    __syncwarp();
  }

  // With a null item, this only tells the consumer that there are no more.
  HEEDFUL_DEVICE void load_queries(const Item* item, int consumer) {
    StageBarriers& barriers = shared_.q_barriers[buffer_.index()][consumer];
    QueryTile& tile = shared_.q[buffer_.index()][consumer];
    if (!kConfig.stages_output()) barriers.empty.wait(buffer_.phase() ^ 1U);
    // TMA takes longer to fill a box with zeros than to load one, so a consumer with no query gets no box.
    const bool has_rows =
        item != nullptr && __any_sync(arch::kAllLanes, has_queries(parameters_, item->work, consumer));
    const int rows = has_rows ? used_rows() : 0;
    const uint32_t own_bit = 1U << ((buffer_.index() * kConfig.consumers) + consumer);
    if (item != nullptr && rows < kMTileRows && (cleared_ & own_bit) == 0) clear_rows_from(rows, tile);
    cleared_ = has_rows ? cleared_ & ~own_bit : cleared_ | own_bit;
    int chunks = kQueryPanels * arch::kChunksPerPanelRow;
    if constexpr (kTrims) {
      // An earlier item's output may have left NaN there.
      if (has_rows) clear_trimmed_channels<kConfig, kMTileRows>(&tile, kMTileRows, parameters_.q_last);
      chunks += parameters_.q_last.chunks - arch::kChunksPerPanelRow;
    }
    if (arch::elect_one()) {
      barriers.full.arrive_expecting(rows * chunks * arch::kChunkBytes);
      if (has_rows) {
        const RaggedCoordinates corner = rows_box(parameters_, parameters_.q_map, item->work, consumer);
#pragma unroll
        for (int panel = 0; panel < kQueryPanels; ++panel) {
          arch::tma_load(tile.address() + (panel * QueryTile::kPanelBytes), query_map(panel),
                         panel_coordinates<kConfig.score_type()>(corner, panel), barriers.full);
        }
      }
    }
    __syncwarp();
  }

  HEEDFUL_DEVICE void prefetch_rotary_tables(const core::WorkItem& item) const {
#pragma unroll 1
    for (int query = arch::lane(); query < kConfig.consumers * parameters_.call.packing().queries;
         query += arch::kWarpThreads) {
      const core::GqaPacking& packing = parameters_.call.packing();
      const tile::Row row = rows_of(query / packing.queries).at(item, query % packing.queries * packing.heads);
      tile::prefetch_tables(problem_.rotary, tile::rotary_position(problem_.rotary, item, row));
    }
  }

  // Returns once the item's Q buffer may be loaded again.
  HEEDFUL_DEVICE void store_rows(const Item& finished) {
    const core::WorkItem& item = finished.work;
#pragma unroll 1
    for (int consumer = 0; consumer < kConfig.consumers; ++consumer) {
      shared_.rows_finished[finished_.index()][consumer].wait(finished_.phase());
      if (!finished.segment.is_last || item.is_split() || !has_queries(parameters_, item, consumer)) continue;
      if (kConfig.stages_output() && parameters_.output_in_chunks && arch::lane() == 0) store_output(item, consumer);
      if (!problem_.lse || item.first_channel != 0) continue;
#pragma unroll 1
      for (int index = arch::lane(); index < kMTileRows; index += arch::kWarpThreads) {
        const tile::Row row = rows_of(consumer).at(item, index);
        const core::SoftmaxState state = shared_.states[finished_.index()][consumer][index];
        tile::store_lse(tile::finish_row(state, problem_, item, row).lse, problem_, item, row);
      }
    }
    if (kConfig.stages_output()) arch::tma_store_wait();
    __syncwarp();
    finished_.advance();
  }

  HEEDFUL_DEVICE void store_output(const core::WorkItem& item, int consumer) const {
    const RaggedCoordinates corner = rows_box(parameters_, parameters_.out_map, item, consumer);
    const uint32_t oldest = buffer_.advanced(1).index();
    const uint32_t source = shared_.q[oldest][consumer].address();
#pragma unroll
    for (int panel = 0; panel < Shared<kConfig>::ValueTile::kPanels; ++panel) {
      arch::tma_store(parameters_.out_map.map, panel_coordinates<kConfig.type>(corner, panel, item.first_channel),
                      source + (panel * QueryTile::kPanelBytes));
    }
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  PipelineState<kConfig.query_buffers> buffer_;  // the Q buffer of the item being loaded
  PipelineState<kLag> finished_;
  uint32_t cleared_ = 0;  // a bit for each Q tile that holds only zeros
};

}  // namespace heedful::sm90::prefill
