// Moves a warp's rows between global memory and its own part of the Q tile: the queries in, and the output out.
//
// With two warps to a scheduler, each instruction between two items takes several cycles. So a lane works out one
// row, and hands its address to the lanes that move it.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/queries.cuh"
#include "cuda/sm80/shared.cuh"

namespace heedful::sm80 {

// The rows are there after the next wait for cp.async and barrier.
template <Config kConfig>
HEEDFUL_DEVICE void load_queries(const gpu::Call& call, Shared<kConfig>& shared, int warp) {
  constexpr int kRows = kConfig.m_tiles * kMTileRows;
  using Rows = tile::GatheredRows<kRows>;
  const core::Problem& problem = call.problem;
  const core::WorkItem& item = shared.item.work;
  auto& queries = shared.queries();
  const DType stored = kConfig.fp8_cache ? problem.q.dtype : kConfig.type;
  const bool converts = stored != kConfig.type || problem.rotary;
  const tile::Row row = gpu::rows_from(call, warp * kRows).at(item, arch::lane());
  const Rows rows(
      [&](int) { return core::CachePlace{row.live && !converts ? item.rows.outer : Rows::kNowhere, row.out_token}; });
  rows.template copy<typename Shared<kConfig>::QueryTile>(problem.q, row.head, {0, 2 * problem.shape.dim},
                                                          queries.address(warp * kRows, 0));
  if (!converts) return;
  arch::cp_async_wait_all();
  __syncthreads();
  gpu::convert_queries<false, false>([&](int index, int byte) { return queries.at(index, byte); }, stored, kConfig.type,
                                     call, item, {static_cast<int>(threadIdx.x), kThreads});
}

// Stores the LSE, and an output that is Call::output_in_chunks. No other warp may still use these rows of `staging`.
template <int kMTiles, int kDim, class Tile>
HEEDFUL_DEVICE void store_through(Tile& staging, tile::Fragment<kDim> (&acc)[kMTiles],
                                  const core::SoftmaxState (&states)[kMTiles][tile::kLaneRows], const gpu::Call& call,
                                  const core::WorkItem& item, int first_row) {
  constexpr int kQuadRows = kMTiles * tile::kLaneRows;  // A quad's lanes take one each.
  constexpr int kQuads = arch::kWarpThreads / tile::kQuadLanes;
  const core::Problem& problem = call.problem;
  const int lane = static_cast<int>(arch::per_lane(arch::lane()));  // This keeps the addresses out of the main loop.
  const int quad = lane / tile::kQuadLanes;
  const int quad_lane = lane % tile::kQuadLanes;

  core::SoftmaxState state = states[0][0];
#pragma unroll
  for (int index = 1; index < kQuadRows; ++index) {
    const auto [row_max, row_sum] = states[index / tile::kLaneRows][index % tile::kLaneRows];
    if (quad_lane % kQuadRows == index) state = {row_max, row_sum};
  }
  const tile::Row row = gpu::rows_from(call, first_row).at(item, (quad_lane % kQuadRows * kQuads) + quad);
  const core::RowResult result = tile::finish_row(state, problem, item, row);
  if (problem.lse && quad_lane < kQuadRows) tile::store_lse(result.lse, problem, item, row);
  const float own_factor = result.factor * tile::output_scale(problem.scales, item);
  const int64_t own_offset = problem.out.offset(item.rows.outer, row.out_token, row.head);
  const uint32_t stored = __ballot_sync(arch::kAllLanes, row.stored);

  const auto stage = [&]<DType kType>() {
#pragma unroll
    for (int index = 0; index < kQuadRows; ++index) {
      const float factor = __shfl_sync(arch::kAllLanes, own_factor, (quad * tile::kQuadLanes) + index);
      tile::stage_row<kType>(staging, first_row + (index * kQuads), lane, acc[index / tile::kLaneRows],
                             index % tile::kLaneRows, factor);
    }
  };
  problem.out.dtype == DType::kFloat16 ? stage.template operator()<DType::kFloat16>()
                                       : stage.template operator()<DType::kBFloat16>();
  __syncwarp();

  constexpr int kRowLanes = arch::kChunksPerPanelRow;
  constexpr int kRowsAtOnce = arch::kWarpThreads / kRowLanes;
  const int own_chunk = lane % kRowLanes;
  const int chunks_left = (problem.shape.dim_v / gpu::kVecChannels) - own_chunk;
  uint16_t* const channels = static_cast<uint16_t*>(problem.out.data) + (own_chunk * gpu::kVecChannels);
  const uint32_t first = staging.address(first_row + (lane / kRowLanes), own_chunk);
#pragma unroll
  for (int before = 0; before < kMTiles * kMTileRows; before += kRowsAtOnce) {
    const int source = (((before % kQuads) + (lane / kRowLanes)) * tile::kQuadLanes) + (before / kQuads);
    auto* const target = reinterpret_cast<uint4*>(channels + __shfl_sync(arch::kAllLanes, own_offset, source));
    const bool is_stored = (stored >> source) % 2 != 0;
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const uint4 chunk = arch::load_chunk(Tile::moved_along(first, before % kRowLanes) +
                                           (before * arch::kPanelRowBytes) + (panel * Tile::kPanelBytes));
      if (is_stored && panel * kRowLanes < chunks_left) target[panel * kRowLanes] = chunk;
    }
  }
}

}  // namespace heedful::sm80
