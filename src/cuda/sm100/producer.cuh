// A producer warp loads the same piece of every tile: a quarter of the latents (see shared.cuh), or the RoPE channels
// of the CTA's keys. Rows outside the sequence arrive as zeros, and their pages are never looked up.
#pragma once

#include <type_traits>

#include "cuda/pipeline/tma_boxes.cuh"
#include "cuda/sm100/shared.cuh"
#include "cuda/tile/convert_fp8.cuh"

namespace heedful::sm100 {

// `Tile` is Subtile or Ropes.
template <DType kType, class Tile>
class Producer {
 public:
  // Quarters 0 and 1 are for QK, and 2 and 3 for PV. The producer of the RoPE channels passes 0.
  HEEDFUL_DEVICE Producer(const Parameters& parameters, Shared<kType>& shared, int quarter)
      : parameters_(parameters),
        call_(parameters.call),
        problem_(call_.problem),
        shared_(shared),
        first_subtile_(quarter * kOwnBuffers),
        key_half_(quarter < kCtas ? arch::cluster_rank() : quarter - kCtas),
        first_channel_((quarter < kCtas ? quarter : arch::cluster_rank()) * kHalfChannels) {}

  HEEDFUL_DEVICE void run() {
    if (parameters_.loading == Loading::kTma) {
      Boxes boxes(kHasRopes ? parameters_.rope_map : parameters_.latent_map);
      each_tile([&](core::WorkItem& item, int iteration) { load_boxes(boxes, item, iteration); });
    } else {
      each_tile([&](core::WorkItem& item, int iteration) { gather(item, iteration); });
      arch::cp_async_wait_all();
    }
    // The CTA must not exit while arrivals on its `empty` barriers are still to come.
    for (int stage = 0; stage < Buffers::kStages; ++stage, stage_.advance()) {
      for (int index = 0; index < kOwnBuffers; ++index) wait_until_empty(index);
    }
  }

 private:
  using Buffers = Shared<kType>;
  // Every latent is read twice, so L2 should keep it.
  using Boxes = TileBoxes<kHalfKeys, arch::Reuse::kLikely>;
  using Rows = tile::GatheredRows<kHalfKeys>;
  using Panel = arch::SwizzledTile<kHalfKeys, arch::kPanelRowBytes>;
  static constexpr bool kHasRopes = std::is_same_v<Tile, Ropes>;
  static constexpr int kOwnBuffers = kHasRopes ? 1 : Buffers::kQuarterSubtiles;

  HEEDFUL_DEVICE bool reads_rotated_copy() const { return kHasRopes && plan::reads_key_copy(problem_); }
  HEEDFUL_DEVICE int32_t channel_of(int index) const { return first_channel_ + (index * Buffers::kSubtileChannels); }

  HEEDFUL_DEVICE Tile& buffer(int index) const {
    if constexpr (kHasRopes) {
      return shared_.ropes[stage_.index()];
    } else {
      return shared_.subtiles[stage_.index()][first_subtile_ + index];
    }
  }
  HEEDFUL_DEVICE StageBarriers& barriers(int index) const {
    return kHasRopes ? shared_.rope_barriers[stage_.index()]
                     : shared_.subtile_barriers[stage_.index()][first_subtile_ + index];
  }
  HEEDFUL_DEVICE void wait_until_empty(int index) const { barriers(index).empty.wait(stage_.phase() ^ 1U); }

  template <class Load>
  HEEDFUL_DEVICE void each_tile(Load load) {
    shared_.items.each([&](core::WorkItem& item) {
      const int iterations = arch::uniform(item.tiles.count());
#pragma unroll 1
      for (int iteration = 0; iteration < iterations; ++iteration, stage_.advance()) load(item, iteration);
    });
  }

  HEEDFUL_DEVICE void load_boxes(Boxes& boxes, core::WorkItem& item, int iteration) const {
    const auto keys_of = [&](int own_iteration) { return half_of_tile(item, own_iteration, key_half_); };
    if (boxes.advance(iteration)) {
      gpu::poison(call_, item,
                  boxes.look_up(problem_.batching, item, reads_rotated_copy(), iteration, item.tiles.count(), keys_of));
    }
#pragma unroll 1
    for (int index = 0; index < kOwnBuffers; ++index) {
      wait_until_empty(index);
      boxes.load<kType>(buffer(index), barriers(index).full, channel_of(index), 1);
    }
  }

  // The pages are looked up before the wait for an empty buffer, and so while the tile before is in flight.
  HEEDFUL_DEVICE void gather(core::WorkItem& item, int iteration) const {
    const core::KeyTile keys = half_of_tile(item, iteration, key_half_);
    tile::prefetch_pages(problem_.batching, item, keys, kTileKeys + (2 * arch::lane()));
    const Rows rows(problem_.batching, item, keys, 0, reads_rotated_copy());
    gpu::poison(call_, item, rows.fault);
    if constexpr (core::is_16_bit(kType)) {
      if (parameters_.loading == Loading::kConverted) return gather_and_convert(rows);
    }
#pragma unroll 1
    for (int index = 0; index < kOwnBuffers; ++index) {
      wait_until_empty(index);
      copy(rows, index, buffer(index), Buffers::kElementBytes);
      barriers(index).full.arrive_after_cp_async();
    }
  }

  template <class Destination>
  HEEDFUL_DEVICE void copy(const Rows& rows, int index, Destination& destination, int element_bytes) const {
    const int32_t channels = kHasRopes ? problem_.shape.dim : problem_.shape.dim_v;
    rows.copy<Destination>(kHasRopes ? problem_.k : problem_.v, 0,
                           {channel_of(index) * element_bytes, channels * element_bytes}, destination.address());
  }

  // FP8 lands in a buffer's last panel. A lane then converts whole rows in place, reading ahead of what it overwrites.
  HEEDFUL_DEVICE void gather_and_convert(const Rows& rows) const {
    constexpr int kChunksAhead = arch::kChunksPerPanelRow / 2;
    const auto fp8 = [&](int index) -> Panel& { return reinterpret_cast<Panel*>(&buffer(index))[Tile::kPanels - 1]; };
#pragma unroll 1
    for (int index = 0; index < kOwnBuffers; ++index) {
      wait_until_empty(index);
      copy(rows, index, fp8(index), 1);
    }
    arch::cp_async_wait_all();
    __syncwarp();
#pragma unroll 1
    for (int index = 0; index < kOwnBuffers; ++index) {
      arch::with_fp8_type(problem_.v.dtype, [&]<DType kFrom>() {
#pragma unroll 1
        for (int row = arch::lane(); row < kHalfKeys; row += arch::kWarpThreads) {
          tile::convert_row<kFrom, kType, 1, kChunksAhead>(fp8(index), row, buffer(index), row, 0);
        }
      });
      barriers(index).full.arrive();
    }
  }

  const Parameters& parameters_;
  const gpu::Call& call_;
  const core::Problem& problem_;
  Buffers& shared_;
  const int first_subtile_;
  const int key_half_;
  const int32_t first_channel_;
  typename Buffers::Stage stage_;
};

}  // namespace heedful::sm100
