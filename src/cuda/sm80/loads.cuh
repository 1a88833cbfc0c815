// The loads that a CTA's warps do together: an item's queries, and its tiles of K and V.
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

// Rows with no query, and channels past the dim, become zero. The caller must wait for cp.async and sync the CTA.
template <Config kConfig, bool kLatent, class Tile>
HEEDFUL_DEVICE void load_queries(Tile& tile, const gpu::DecodeCall& call, const core::WorkItem& item) {
  const core::HeadTensor& q = kLatent ? call.problem.q_latent : call.problem.q;
  if (!call.queries_vectorized || q.dtype != kConfig.type || (!kLatent && call.problem.rotary)) {
    clear_tile(tile);
    __syncthreads();
    return gpu::load_queries<kConfig.type, kConfig.fp8_cache, kLatent>(tile, call, item, all_threads());
  }
  constexpr int kRowThreads = arch::kChunksPerPanelRow;
  const int chunks = (kLatent ? call.problem.shape.dim_v : call.problem.shape.dim) / gpu::kVecChannels;
#pragma unroll 1
  for (int index = threadIdx.x / kRowThreads; index < kConfig.rows(); index += kThreads / kRowThreads) {
    const tile::Row row = gpu::rows_from(call, 0).at(item, index);
    const auto* const source = static_cast<const uint4*>(q.row(item.rows.outer, row.out_token, row.head));
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int chunk = (panel * kRowThreads) + (threadIdx.x % kRowThreads);
      arch::cp_async_bytes(tile.address(index, chunk), source + chunk,
                           row.live && chunk < chunks ? arch::kChunkBytes : 0);
    }
  }
}

// Gathers one warp's slice of a tile's rows, which may lie anywhere.
template <Config kConfig>
class WarpGather {
 public:
  HEEDFUL_DEVICE WarpGather(const gpu::DecodeCall& call, gpu::DecodeItem& item, int index, int warp, bool in_copy)
      : first_row_(warp * kRows),
        rows_(call.problem.batching, item.work,
              has_rows() ? item.work.tiles.at(index, kConfig.tile_keys()) : core::KeyTile{}, first_row_, in_copy) {
    gpu::poison(call, item, rows_.fault);
  }

  template <class Tile>
  HEEDFUL_DEVICE void copy(Tile& tile, const core::HeadTensor& tensor, int32_t head, int32_t dim) const {
    if (!has_rows()) return;
    rows_.template copy<Tile>(tensor, head, {0, dim * kConfig.element_bytes()}, tile.address(first_row_, 0));
  }

 private:
  // A warp takes at least the swizzle's period of 8 rows, so some warps may have none.
  static constexpr int kRows = core::max(kConfig.tile_keys() / kWarps, 8);

  HEEDFUL_DEVICE bool has_rows() const {
    return kWarps * kRows == kConfig.tile_keys() || first_row_ < kConfig.tile_keys();
  }

  int first_row_;
  tile::GatheredRows<kRows> rows_;
};

// Loads prefill's tiles of K and V, one at a time, while the one before is in use. Every warp runs it.
template <Config kConfig>
class PromptProducer {
 public:
  HEEDFUL_DEVICE PromptProducer(const Parameters& parameters, Shared<kConfig>& shared, int warp)
      : parameters_(parameters),
        problem_(parameters.call.problem),
        shared_(shared),
        strided_tiles_(shared.strided_tiles),
        warp_(warp) {}

  template <bool kKeys>
  HEEDFUL_DEVICE void start(int index) {
    if (!strided_tiles_.contains(index)) {
      if (!kThroughRegisters) gather<kKeys>(index);
      return;
    }
    const int64_t stride = (kKeys ? problem_.k : problem_.v).token_stride * kConfig.element_bytes();
    const int32_t own_bytes = (dim<kKeys>() * kConfig.element_bytes()) - own_byte();
    const char* source = (kKeys ? shared_.first_keys : shared_.first_values) +
                         (((index * kConfig.tile_keys()) + own_row()) * stride) + own_byte();
#pragma unroll
    for (int round = 0; round < kRounds; ++round, source += kRoundRows * stride) {
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const int byte = line * arch::kLineBytes;
        if constexpr (kThroughRegisters) {
          in_flight_[round][line] = arch::fetch_chunk(source + byte, byte < own_bytes);
        } else {
          arch::cp_async(own_address<kKeys>() + offset(round, line), source + byte, byte < own_bytes);
        }
      }
    }
  }

  // Returns once the tile is in shared memory, and no warp still reads what the next load will overwrite.
  template <bool kKeys>
  HEEDFUL_DEVICE void finish(int index) {
    if constexpr (kThroughRegisters) {
      __syncthreads();
      if (strided_tiles_.contains(index)) {
#pragma unroll
        for (int chunk = 0; chunk < kRounds * kLines; ++chunk) {
          arch::store_chunk(own_address<kKeys>() + offset(chunk / kLines, chunk % kLines),
                            in_flight_[chunk / kLines][chunk % kLines]);
        }
      } else {
        gather<kKeys>(index);
      }
    }
    arch::cp_async_wait_all();
    __syncthreads();
  }

 private:
  using Tile = typename Shared<kConfig>::Values;
  static constexpr bool kThroughRegisters = kConfig.loads_through_registers();
  static constexpr int kRowThreads = arch::kChunksPerPanelRow;
  static constexpr int kRoundRows = kThreads / kRowThreads;
  static constexpr int kRounds = kConfig.tile_keys() / kRoundRows;
  static constexpr int kLines = Tile::kPanels;

  static HEEDFUL_DEVICE int own_row() { return static_cast<int>(threadIdx.x / kRowThreads); }
  static HEEDFUL_DEVICE int own_byte() { return static_cast<int>(threadIdx.x % kRowThreads) * arch::kChunkBytes; }
  static HEEDFUL_DEVICE uint32_t offset(int round, int line) {
    return Tile::offset(round * kRoundRows, 0) + (line * Tile::kPanelBytes);
  }

  template <bool kKeys>
  HEEDFUL_DEVICE Tile& tile() const {
    return kKeys ? shared_.keys(0) : shared_.values(0);
  }
  template <bool kKeys>
  HEEDFUL_DEVICE int32_t dim() const {
    return kKeys ? problem_.shape.dim : problem_.shape.dim_v;
  }
  template <bool kKeys>
  HEEDFUL_DEVICE uint32_t own_address() const {
    return tile<kKeys>().address(own_row(), own_byte() / arch::kChunkBytes);
  }

  template <bool kKeys>
  HEEDFUL_DEVICE void gather(int index) const {
    WarpGather<kConfig>(parameters_.call, shared_.item, index, warp_, kKeys && plan::reads_key_copy(problem_))
        .copy(tile<kKeys>(), kKeys ? problem_.k : problem_.v, shared_.item.work.kv_head, dim<kKeys>());
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  const core::TileRange strided_tiles_;
  const int warp_;
  uint4 in_flight_[kRounds][kLines];
};

}  // namespace heedful::sm80
