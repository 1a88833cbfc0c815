// A summer warpgroup: the weighted sums of half of the latent channels, for all rows. It also widens that half of an
// FP8 cache.
#pragma once

#include "cuda/arch/wgmma.cuh"
#include "cuda/sm90/mla/shared.cuh"
#include "cuda/tile/convert_fp8.cuh"

namespace heedful::sm90::mla {

template <Config kConfig>
class PvWarpgroup {
 public:
  HEEDFUL_DEVICE PvWarpgroup(const Parameters& parameters, const gpu::DecodeCall& call, Shared<kConfig>& shared,
                             int pv_group, int warp)
      : parameters_(parameters),
        call_(call),
        shared_(shared),
        pv_group_(pv_group),
        first_row_(warp * tile::kWarpRows) {}

  HEEDFUL_DEVICE void run() {
    for (ItemQueue::State cursor;; shared_.items.close(cursor)) {
      const gpu::DecodeItem* const item = shared_.items.open(cursor);
      if (item == nullptr) return;
      if (schedules()) publish(cursor.advanced(1));
      sum(*item, shared_.notes[cursor.index()]);
    }
  }

 private:
  static constexpr int kChannels = Shared<kConfig>::kHalfChannels;
  static constexpr int kProductChannels = 128;  // a wider product does not compile for a block this large
  static constexpr int kProducts = kChannels / kProductChannels;
  using Accumulator = tile::Fragment<kProductChannels>;

  // Between items a summer has registers to spare. This is the warp with the fewest live rows, of the summer that
  // starts later.
  HEEDFUL_DEVICE bool schedules() const { return pv_group_ == kPvGroups - 1 && first_row_ == kRows - tile::kWarpRows; }

  HEEDFUL_DEVICE void publish(ItemQueue::State cursor) {
    shared_.items.publish(cursor,
                          [&](gpu::DecodeItem& item) { shared_.make_next_item(call_, parameters_.key_grid, item); });
  }

  HEEDFUL_DEVICE void sum(const gpu::DecodeItem& item, const ItemNotes& notes) {
    if constexpr (kConfig.fp8_cache) convert_next();
    skipped_ ^= 1U << tile_.stage.index();
    tile_.advance();  // past the queries
    tile::SegmentTotals<kChannels / 2> totals;
    core::SoftmaxState states[tile::kLaneRows];
    int left = arch::warp_max(item.tiles.count);
    do {
#pragma unroll
      for (Accumulator& acc : acc_) acc.clear();
      do {
        add_tile(left == 1);
      } while (--left % kSegmentTiles != 0);
#pragma unroll
      for (int row = 0; row < tile::kLaneRows; ++row) states[row] = notes.states[first_row_ + tile::row_in_warp(row)];
      const int all_tiles = arch::warp_max(item.tiles.count);
      if (all_tiles <= kSegmentTiles) break;
      const auto weights = totals.add_states(states, all_tiles - left <= kSegmentTiles);
#pragma unroll
      for (int product = 0; product < kProducts; ++product) {
        totals.add_values(acc_[product].values, weights, product * kProductChannels / 2);
      }
    } while (left > 0);
    if (item.split.is_whole()) {
      store_output(item.work, notes);
    } else {
      store_partial(item, notes.partial, states);
    }
  }

  HEEDFUL_DEVICE void add_tile(bool is_last) {
    if constexpr (kConfig.fp8_cache) {
      if (!is_last) convert_next();
    }
    shared_.scored[tile_.stage.index()][pv_group_].wait(tile_.stage.phase() ^ ((skipped_ >> tile_.stage.index()) & 1U));
    correct();
    multiply();
    release(shared_.empty[tile_.stage.index()][pv_group_], parameters_.cluster);
    tile_.advance();
  }

  HEEDFUL_DEVICE void convert_next() {
    constexpr int kKeys = Fp8Stage<kConfig.latent>::kKeys;
    constexpr int kStageWarps = kWarpgroupWarps * kKeys / kTileKeys;
    static_assert(kKeys == arch::kWarpThreads && kConfig.halves % 2 == 0);
    TileState<kConfig> next = tile_;
    next.advance();
    const uint32_t warp = first_row_ / uint32_t{tile::kWarpRows};
    const auto fp8 = fp8_.moved(static_cast<int>(warp / kStageWarps));
    fp8_ = fp8_.moved(kTileKeys / kKeys);
    const auto& from = shared_.fp8.at[fp8.stage()];
    StageBarriers& barriers = shared_.fp8_barriers[fp8.barrier.index()];
    const auto row = static_cast<int>(arch::per_lane(arch::lane()));  // or every chunk's offset would take a register
    const int converted_row = (warp / kStageWarps * kKeys) + row;
    const int row_thread = warp % kStageWarps;
    barriers.full.wait(fp8.barrier.phase());
    shared_.wait_for_stage(next.stage);
    arch::with_fp8_type(call_.problem.v.dtype, [&]<DType kFrom>() {
      tile::convert_row<kFrom, kConfig.type, kStageWarps, 2>(
          from.halves[pv_group_], row, shared_.halves[next.half(pv_group_)], converted_row, row_thread);
      tile::convert_row<kFrom, kConfig.type, kPvGroups * kStageWarps, 1>(
          from.ropes, row, shared_.ropes[next.stage.index()], converted_row, (pv_group_ * kStageWarps) + row_thread);
    });
    __syncwarp();
    if (arch::lane() == 0) barriers.empty.arrive();
    arch::fence_async_proxy();
    __syncwarp();
    if (arch::lane() == 0) shared_.full[next.stage.index()][pv_group_].arrive();
  }

  HEEDFUL_DEVICE void correct() {
    const float2 both = shared_.corrections[tile_.stage.index()][threadIdx.x % kWarpgroupThreads / tile::kQuadLanes];
    const float factors[] = {both.x, both.y};
    if (!__any_sync(arch::kAllLanes, factors[0] != 1.0F || factors[1] != 1.0F)) return;
#pragma unroll
    for (Accumulator& acc : acc_) acc.scale_rows(factors);
  }

  HEEDFUL_DEVICE void multiply() {
    constexpr int kPanelBytes = Shared<kConfig>::Half::kPanelBytes;
    constexpr int kBytesPerChannel = kPanelBytes / (arch::kPanelRowBytes / 2);
    const auto weights = arch::SharedOperand::at(shared_.ropes[tile_.stage.index()].address());
    const auto latents = arch::SharedOperand::at(shared_.halves[tile_.half(pv_group_)].address(), kPanelBytes);
    arch::wgmma_fence();
#pragma unroll
    for (int index = 0; index < kProducts * (2 * kTileKeys / arch::kStepBytes); ++index) {
      const int step = index / kProducts;
      const int product = index % kProducts;
      arch::wgmma<kConfig.type, arch::Along::kN>(
          acc_[product].values, weights.advanced(arch::step_along_rows<typename Shared<kConfig>::Ropes>(step)),
          latents.advanced((product * kProductChannels * kBytesPerChannel) + arch::step_down_rows(step)), true);
    }
    arch::wgmma_commit();
#pragma unroll
    for (Accumulator& acc : acc_) arch::wgmma_wait<0>(acc.values);
  }

  HEEDFUL_DEVICE void store_output(const core::WorkItem& item, const ItemNotes& notes) {
    const tile::WarpRows rows = gpu::rows_from(call_, arch::uniform(first_row_));
    const float* const own = notes.row_factors + rows.first_row;
    const float factors[] = {own[tile::row_in_warp(0)], own[tile::row_in_warp(1)]};
    if (rows.first_row >= gpu::count_live_rows(item, call_.schedule.packing)) return;
    tile::store_live_rows(acc_, factors, call_.problem, item, rows, pv_group_ * kChannels,
                          parameters_.output_in_chunks);
  }

  HEEDFUL_DEVICE void store_partial(const gpu::DecodeItem& item, int32_t partial,
                                    const core::SoftmaxState (&states)[tile::kLaneRows]) {
    const int live_rows = gpu::count_live_rows(item.work, call_.schedule.packing);
    if (first_row_ >= live_rows) return;
    gpu::store_fp16_partial(
        acc_, shared_.acc_absmax_of, pv_group_, {first_row_, live_rows},
        [&](int index) { return call_.partial_row(partial, index); }, [&](int row) { return states[row]; },
        [&] { sync_with_other_pv_group(); });
  }

  // With its warp that has the same rows. Barriers 0 to 2 are the block's and the scorer's.
  HEEDFUL_DEVICE void sync_with_other_pv_group() const {
    arch::named_barrier_sync(3 + (first_row_ / tile::kWarpRows), kPvGroups * arch::kWarpThreads);
  }

  const Parameters& parameters_;
  const gpu::DecodeCall& call_;
  Shared<kConfig>& shared_;
  const int pv_group_;
  const int first_row_;
  TileState<kConfig> tile_;
  uint32_t skipped_ = 0;  // a bit for each stage that has held queries an odd number of times: they are never `scored`
  Fp8State<Shared<kConfig>::kFp8Stages> fp8_;
  Accumulator acc_[kProducts];
};

}  // namespace heedful::sm90::mla
