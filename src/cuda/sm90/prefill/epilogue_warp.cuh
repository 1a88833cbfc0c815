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
      : parameters_(parameters), problem_(parameters.problem), shared_(shared) {}

  HEEDFUL_DEVICE void run() {
    arch::prefetch_tensor_map(parameters_.q_map.map);
    arch::pdl_wait();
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

  HEEDFUL_DEVICE const Item* load_next(ItemReader<kConfig>& reader) {
    const Item* const item = reader.next(shared_);
    if (item != nullptr && problem_.rotary) prefetch_rotary_tables(item->work);
    if (arch::elect_one()) load_queries(item);
    __syncwarp();
    return item;
  }

  HEEDFUL_DEVICE tile::WarpRows rows_of(int consumer) const {
    return {parameters_.packing, problem_.rules, m_tile_of<kConfig>(consumer), 0};
  }

  // Returns the coordinates of a consumer's box, for a sequence that has `tokens` tokens in the map's tensor.
  HEEDFUL_DEVICE RaggedCoordinates coordinates_of(const RaggedTensorMap& map, const core::WorkItem& item, int consumer,
                                                  int32_t tokens) const {
    const int32_t before = m_tile_of<kConfig>(consumer) * parameters_.packing.queries;
    const int32_t count = min(max(tokens - item.first_query, 0) - before, parameters_.packing.queries);
    const int32_t token = item.rows.start + item.first_query + (count > 0 ? before : 0);
    return map.coordinates({item.rows.outer, token}, item.first_head, 0, count);
  }

  HEEDFUL_DEVICE arch::BoxCoordinates query_box(const core::WorkItem& item, int consumer, int panel) const {
    const RaggedCoordinates corner =
        coordinates_of(parameters_.q_map, item, consumer, item.len_k == 0 ? 0 : item.len_q);
    return panel_coordinates<kConfig.score_type()>(corner, panel);
  }

  // One lane calls this. With a null item, it only tells the consumers that there are no more.
  HEEDFUL_DEVICE void load_queries(const Item* item) {
    // A single Q buffer is free only at the last moment, so a prefetch into L2 hides DRAM's latency.
    if (!kConfig.stages_output() && item != nullptr) {
#pragma unroll 1
      for (int box = 0; box < kConfig.consumers * kQueryPanels; ++box) {
        arch::tma_prefetch(parameters_.q_map.map, query_box(item->work, box / kQueryPanels, box % kQueryPanels));
      }
    }
#pragma unroll 1
    for (int consumer = 0; consumer < kConfig.consumers; ++consumer) {
      StageBarriers& barriers = shared_.q_barriers[buffer_.index()][consumer];
      if (!kConfig.stages_output()) barriers.empty.wait(buffer_.phase() ^ 1U);
      barriers.full.arrive_expecting(item != nullptr ? kQueryPanels * QueryTile::kPanelBytes : 0);
      if (item == nullptr) continue;
#pragma unroll
      for (int panel = 0; panel < kQueryPanels; ++panel) {
        arch::tma_load(shared_.q[buffer_.index()][consumer].address() + (panel * QueryTile::kPanelBytes),
                       parameters_.q_map.map, query_box(item->work, consumer, panel), barriers.full);
      }
    }
  }

  HEEDFUL_DEVICE void prefetch_rotary_tables(const core::WorkItem& item) const {
#pragma unroll 1
    for (int query = arch::lane(); query < kConfig.consumers * parameters_.packing.queries;
         query += arch::kWarpThreads) {
      const tile::Row row = rows_of(0).at(item, query * parameters_.packing.heads);
      if (item.len_k != 0) tile::prefetch_tables(problem_.rotary, tile::rotary_position(problem_.rotary, item, row));
    }
  }

  // Returns once the item's Q buffer may be loaded again.
  HEEDFUL_DEVICE void store_rows(const Item& finished) {
    const core::WorkItem& item = finished.work;
#pragma unroll 1
    for (int consumer = 0; consumer < kConfig.consumers; ++consumer) {
      shared_.rows_finished[finished_.index()][consumer].wait(finished_.phase());
      if (!finished.segment.is_last || (kConfig.has_split_kv && !finished.is_stored[consumer])) continue;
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
    const RaggedCoordinates corner = coordinates_of(parameters_.out_map, item, consumer, item.rows.count);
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
};

}  // namespace heedful::sm90::prefill
