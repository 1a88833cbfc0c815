// Loads an item's tiles of K and V, one at a time, while the one before is in use. Every warp takes part.
#pragma once

#include "cuda/common/warp_gather.cuh"
#include "cuda/sm80/shared.cuh"

namespace heedful::sm80 {

template <Config kConfig>
class TileLoader {
 public:
  HEEDFUL_DEVICE TileLoader(const Parameters& parameters, Shared<kConfig>& shared, int warp)
      : parameters_(parameters), problem_(parameters.call.problem), shared_(shared), warp_(warp) {}

  template <bool kKeys>
  HEEDFUL_DEVICE void start(int index) {
    if (!shared_.item.strided_tiles.contains(index)) {
      if (!kThroughRegisters) gather<kKeys>(index);
      return;
    }
    const int64_t stride = (kKeys ? problem_.k : problem_.v).token_stride * kConfig.element_bytes();
    const int32_t own_bytes = (dim<kKeys>() * kConfig.element_bytes()) - own_byte();
    const char* source = (kKeys ? shared_.item.first_keys : shared_.item.first_values) +
                         ((keys_before(index) + own_row()) * stride) + own_byte();
    const uint32_t target = own_address<kKeys>();
#pragma unroll
    for (int round = 0; round < kRounds; ++round, source += kRoundRows * stride) {
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const int byte = line * arch::kLineBytes;
        if constexpr (kThroughRegisters) {
          in_flight_[round][line] = arch::fetch_chunk(source + byte, byte < own_bytes);
        } else {
          arch::cp_async(target + offset(round, line), source + byte, byte < own_bytes);
        }
      }
    }
  }

  // Returns once the tile is in shared memory, and no warp still reads what the next load will overwrite.
  template <bool kKeys>
  HEEDFUL_DEVICE void finish(int index) {
    if constexpr (kThroughRegisters) {
      __syncthreads();
      if (shared_.item.strided_tiles.contains(index)) {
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
  using Tile = typename Shared<kConfig>::Tile;
  static constexpr bool kThroughRegisters = kConfig.loads_through_registers();
  static constexpr int kRowThreads = arch::kChunksPerPanelRow;
  static constexpr int kRoundRows = kThreads / kRowThreads;
  static constexpr int kRounds = kConfig.tile_keys / kRoundRows;
  static constexpr int kLines = Tile::kPanels;

  // On Blackwell a sparse kernel has no register for what derives from the row, and a shuffle keeps that in the loop.
  static HEEDFUL_DEVICE int own_row() {
    return static_cast<int>((kConfig.sparse ? arch::per_lane(threadIdx.x) : threadIdx.x) / kRowThreads);
  }
  static HEEDFUL_DEVICE int own_byte() { return static_cast<int>(threadIdx.x % kRowThreads) * arch::kChunkBytes; }
  static HEEDFUL_DEVICE uint32_t offset(int round, int line) {
    return Tile::offset(round * kRoundRows, 0) + (line * Tile::kPanelBytes);
  }

  HEEDFUL_DEVICE core::KeyTile keys_of(int index) const {
    const core::KeyTiles& tiles = shared_.item.work.tiles;
    if constexpr (kConfig.sparse) {
      const core::KeyTile tile =
          kConfig.general ? tiles.at(index, kConfig.tile_keys) : tiles.window.at(index, kConfig.tile_keys);
      return gpu::VisitedTiles::of(parameters_, shared_.item).place(tile);
    }
    return tiles.at(index, kConfig.tile_keys);
  }

  // The distance from Item::first_keys to a tile.
  HEEDFUL_DEVICE int32_t keys_before(int index) const {
    if (!kConfig.sparse) return index * kConfig.tile_keys;
    const core::KeyTiles& tiles = shared_.item.work.tiles;
    return keys_of(index).first_key - tiles.window.origin +
           (kConfig.general ? tiles.sinks.tiles * kConfig.tile_keys : 0);
  }

  template <bool kKeys>
  HEEDFUL_DEVICE Tile& tile() const {
    return kKeys ? shared_.keys() : shared_.values();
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
    core::WorkItem& work = shared_.item.work;
    const core::KeyTile keys = keys_of(index);
    const gpu::WarpGather<kConfig.tile_keys, kWarps, kConfig.element_bytes()> rows(
        parameters_.call, work, keys, warp_, kKeys && plan::reads_key_copy(problem_));
    rows.copy(tile<kKeys>(), kKeys ? problem_.k : problem_.v, work.kv_head, dim<kKeys>());
    if (kKeys) return;  // K has the same pages
    gpu::poison(parameters_.call, work, rows.fault());
    tile::prefetch_pages(problem_.batching, work, keys, kConfig.tile_keys + static_cast<int>(threadIdx.x));
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  const int warp_;
  uint4 in_flight_[kRounds][kLines];
};

}  // namespace heedful::sm80
