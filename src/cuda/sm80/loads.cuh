// What all warps load together: an item's queries, and its tiles of K and V.
#pragma once

#include "cuda/common/queries.cuh"
#include "cuda/sm80/shared.cuh"

namespace heedful::sm80 {

template <class Tile>
HEEDFUL_DEVICE void clear_tile(Tile& tile) {
  for (uint32_t chunk = threadIdx.x; chunk < sizeof(tile) / sizeof(uint4); chunk += kThreads) {
    reinterpret_cast<uint4*>(tile.bytes)[chunk] = {};
  }
}

// Rows with no query, and channels past the dim, are zero. The loads end with the next wait for copies and barrier.
template <Config kConfig, bool kLatent, class Tile>
HEEDFUL_DEVICE void load_queries(Tile& tile, const gpu::DecodeCall& call, const core::WorkItem& item) {
  const core::HeadTensor& q = kLatent ? call.problem.q_latent : call.problem.q;
  if (!call.queries_in_runs || q.dtype != kConfig.type || (!kLatent && call.problem.rotary)) {
    clear_tile(tile);
    __syncthreads();
    return gpu::load_queries<kConfig.type, kConfig.fp8_cache, kLatent>(tile, call, item, all_threads());
  }
  constexpr int kRowThreads = arch::kChunksPerPanelRow;
  const int chunks = (kLatent ? call.problem.shape.dim_v : call.problem.shape.dim) / gpu::kRunChannels;
#pragma unroll 1
  for (int index = threadIdx.x / kRowThreads; index < kConfig.rows(); index += kThreads / kRowThreads) {
    const tile::Row row = gpu::rows_from(call, 0).at(item, index);
    const auto* const source = static_cast<const uint4*>(q.row(item.rows.outer, row.out_token, row.head));
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int chunk = (panel * kRowThreads) + (threadIdx.x % kRowThreads);
      arch::copy_part_of_chunk(tile.address(index, chunk), source + chunk,
                               row.live && chunk < chunks ? arch::kChunkBytes : 0);
    }
  }
}

// Rows that lie `stride` bytes apart.
template <int kRows, class Tile>
HEEDFUL_DEVICE void copy_rows_in_line(Tile& tile, const char* first_row, int64_t stride, int32_t row_bytes,
                                      arch::Reuse reuse) {
  constexpr int kRowThreads = core::min(Tile::kRowChunks, arch::kChunksPerPanelRow);
  constexpr int kRowsAtOnce = kThreads / kRowThreads;
  static_assert(kRows % kRowsAtOnce == 0);
  const uint32_t row = threadIdx.x / kRowThreads;
  const int byte = static_cast<int>(threadIdx.x % kRowThreads) * arch::kChunkBytes;
  const uint32_t destination = arch::per_lane(tile.address(row, byte / arch::kChunkBytes));
  const char* source = first_row + (row * stride) + byte;
#pragma unroll
  for (int first = 0; first < kRows; first += kRowsAtOnce, source += kRowsAtOnce * stride) {
#pragma unroll
    for (int line = 0; line < Tile::kRowChunks / kRowThreads; ++line) {
      arch::copy_chunk(destination + Tile::offset(first, 0) + (line * Tile::kPanelBytes),
                       source + (line * arch::kLineBytes), byte + (line * arch::kLineBytes) < row_bytes, reuse);
    }
  }
}

// Starts to load a tile of K or V.
template <Config kConfig, bool kKeys, class Tile>
HEEDFUL_DEVICE void load_tile(Tile& tile, const Parameters& parameters, Shared<kConfig>& shared, int index,
                              bool is_inner, int warp) {
  constexpr int kTileKeys = kConfig.tile_keys();
  constexpr int kWarpKeys =
      core::max(kTileKeys / kWarps, 8);  // a whole period of the swizzle, so some warps may have none
  const gpu::DecodeCall& call = parameters.call;
  const core::Problem& problem = call.problem;
  const core::WorkItem& work = shared.item.work;
  const core::HeadTensor& tensor = kKeys ? problem.k : problem.v;
  const int32_t row_bytes = (kKeys ? problem.shape.dim : problem.shape.dim_v) * kConfig.element_bytes();
  const arch::Reuse reuse = kConfig.role == Role::kPrefill ? arch::Reuse::kLikely : gpu::reuse_of(call, work);
  if (is_inner && parameters.rows_in_line) {
    const int64_t stride = tensor.token_stride * kConfig.element_bytes();
    const char* const first_row = (kKeys ? shared.first_keys : shared.first_values) + (index * kTileKeys * stride);
    return copy_rows_in_line<kTileKeys>(tile, first_row, stride, row_bytes, reuse);
  }
  const int first_row = warp * kWarpKeys;
  if (kWarps * kWarpKeys > kTileKeys && first_row >= kTileKeys) return;
  const tile::GatheredRows<kWarpKeys> rows(problem.batching, work, work.tiles.at(index, kTileKeys), first_row,
                                           kKeys && plan::reads_key_copy(problem));
  gpu::spoil(call, shared.item, rows.fault);
  rows.template copy<Tile>(tensor, work.kv_head, {0, row_bytes}, tile.address(first_row, 0), reuse);
}

}  // namespace heedful::sm80
