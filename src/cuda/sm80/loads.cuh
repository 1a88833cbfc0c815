// Loads an item's tiles of K and V, one at a time, while the one before is in use. Each warp takes a run of every
// tile's rows.
//
// Every instruction before a load delays a GEMM too. So a warp locates its runs of several tiles at once, with a lane
// for each, and a load only reads that note.
#pragma once

#include "cuda/common/warp_gather.cuh"
#include "cuda/sm80/shared.cuh"

namespace heedful::sm80 {

template <Config kConfig>
class TileLoader {
 public:
  HEEDFUL_DEVICE TileLoader(const Parameters& parameters, Shared<kConfig>& shared)
      : parameters_(parameters), problem_(parameters.call.problem), shared_(shared) {}

  // A tile's K must start before its V, and that before the next K.
  template <bool kKeys>
  HEEDFUL_DEVICE void start(int index) {
    if (kKeys && index % kLocatedTiles == 0) locate_runs(index);
    const uint32_t thread = arch::per_lane(threadIdx.x);  // This keeps the addresses out of the main loop's registers.
    const Run& run = shared_.runs[thread / arch::kWarpThreads][index % kLocatedTiles];
    const auto own_row = static_cast<int>(thread / kRowThreads % kRoundRows);
    const auto own_byte = static_cast<int>(thread % kRowThreads) * arch::kChunkBytes;
    const int64_t stride = (kKeys ? problem_.k : problem_.v).token_stride * kConfig.element_bytes();
    const char* source = (kKeys ? run.keys : run.values) + (own_row * stride) + own_byte;
    const uint32_t rows = run.rows >> own_row;
    if (!shared_.item.has_runs) {
      if (!kThroughRegisters) gather<kKeys>(index);
      return;
    }
    const int32_t own_bytes = (dim<kKeys>() * kConfig.element_bytes()) - own_byte;
#pragma unroll
    for (int round = 0; round < kRounds; ++round, source += kRoundRows * stride) {
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const int byte = line * arch::kLineBytes;
        const bool exists = ((byte < own_bytes ? rows : 0) & (1U << (round * kRoundRows))) != 0;
        if constexpr (kThroughRegisters) {
          in_flight_[round][line] = arch::fetch_chunk(source + byte, exists);
        } else {
          arch::cp_async(address_of<kKeys>(thread, round, line), source + byte, exists);
        }
      }
    }
  }

  // Returns once the tile is in shared memory, and no warp still reads what the next load will overwrite.
  template <bool kKeys>
  HEEDFUL_DEVICE void finish(int index) {
    if constexpr (kThroughRegisters) {
      __syncthreads();
      if (shared_.item.has_runs) {
#pragma unroll
        for (int chunk = 0; chunk < kRounds * kLines; ++chunk) {
          arch::store_chunk(address_of<kKeys>(threadIdx.x, chunk / kLines, chunk % kLines),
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
  static constexpr int kRoundRows = arch::kWarpThreads / kRowThreads;
  static constexpr int kRounds = kConfig.run_rows() / kRoundRows;
  static constexpr int kLines = Tile::kPanels;

  template <bool kKeys>
  HEEDFUL_DEVICE uint32_t address_of(uint32_t thread, int round, int line) const {
    constexpr int kRows = kConfig.run_rows();
    const uint32_t first = tile<kKeys>().address(
        (thread / arch::kWarpThreads * kRows) + (thread / kRowThreads % kRoundRows), thread % kRowThreads);
    const int rows = round * kRoundRows;
    return Tile::moved_along(first, rows % kRowThreads) + (rows * arch::kPanelRowBytes) + (line * Tile::kPanelBytes);
  }

  HEEDFUL_DEVICE void locate_runs(int first_index) const {
    core::WorkItem& work = shared_.item.work;
    if (!shared_.item.has_runs) return;
    const uint32_t thread = arch::per_lane(threadIdx.x);
    const auto own = static_cast<int>(thread % arch::kWarpThreads);
    const int first_row = static_cast<int>(thread / arch::kWarpThreads) * kConfig.run_rows();
    const core::KeyTile keys = keys_of(min(first_index + own, work.tiles.count() - 1));
    const auto rows_before = [&](int32_t key) {
      const int column = tile::sliding_column<kConfig.tile_keys>(key, keys);
      return (1U << core::clamp(column - first_row, 0, kConfig.run_rows())) - 1;
    };
    Run run{.rows = own < kLocatedTiles ? rows_before(keys.keys.end) & ~rows_before(keys.keys.begin) : 0};
    core::Fault fault;
    if (run.rows != 0) {
      const core::Batching& batching = problem_.batching;
      const core::CachePlace place = core::locate_slot(batching, work.slots, work.leftpad + keys.first_key + first_row);
      fault = core::check_page(batching, work.sequence, place.outer);
      const auto row_of = [&](const core::HeadTensor& tensor) {
        return static_cast<const char*>(tensor.data) +
               (tensor.offset(place.outer, place.token, work.kv_head) * kConfig.element_bytes());
      };
      run = {row_of(problem_.k), row_of(problem_.v), fault ? 0 : run.rows};
      tile::prefetch_pages(batching, work, keys, kLocatedTiles * kConfig.tile_keys);
    }
    if (own < kLocatedTiles) shared_.runs[thread / arch::kWarpThreads][own] = run;
    __syncwarp();
    gpu::poison(parameters_.call, work, fault);
  }

  HEEDFUL_DEVICE core::KeyTile keys_of(int index) const {
    const core::KeyTiles& tiles = shared_.item.work.tiles;
    const core::KeyTile tile =
        kConfig.general ? tiles.at(index, kConfig.tile_keys) : tiles.window.at(index, kConfig.tile_keys);
    if constexpr (kConfig.sparse) return gpu::VisitedTiles::of(parameters_, shared_.item).place(tile);
    return tile;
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
  HEEDFUL_DEVICE void gather(int index) const {
    core::WorkItem& work = shared_.item.work;
    const core::KeyTile keys = keys_of(index);
    const gpu::WarpGather<kConfig.tile_keys, kWarps, kConfig.element_bytes()> rows(
        parameters_.call, work, keys, arch::warp(), kKeys && plan::reads_key_copy(problem_));
    rows.copy(tile<kKeys>(), kKeys ? problem_.k : problem_.v, work.kv_head, dim<kKeys>());
    if (kKeys) return;  // K has the same pages
    gpu::poison(parameters_.call, work, rows.fault());
    tile::prefetch_pages(problem_.batching, work, keys, kConfig.tile_keys + static_cast<int>(threadIdx.x));
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  uint4 in_flight_[kRounds][kLines];
};

}  // namespace heedful::sm80
