// One of the MLA kernel's two PV warpgroups: PV for all rows and half of the latent channels. It also converts that
// half of an FP8 cache, or half of a tile's records.
#pragma once

#include "cuda/arch/wgmma.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/sm90/mla/shared.cuh"
#include "cuda/tile/convert_fp8.cuh"

namespace heedful::sm90::mla {

template <Config kConfig>
class PvWarpgroup {
 public:
  HEEDFUL_DEVICE PvWarpgroup(const Parameters& parameters, Shared<kConfig>& shared, int pv_group, int warp)
      : parameters_(parameters),
        call_(parameters.call),
        shared_(shared),
        pv_group_(pv_group),
        first_row_(warp * tile::kWarpRows) {}

  HEEDFUL_DEVICE void run() {
    ItemQueueState item_state;
    for (bool has_item = !schedules() || arch::uniform(shared_.items.starts_full()) != 0;; has_item = true) {
      if (has_item && shared_.items.open(item_state) == nullptr) return;
      if (schedules())
        shared_.items.template publish<kTileKeys>(item_state.advanced(has_item ? 1 : 0), call_, parameters_.key_grid);
      if (!has_item) continue;
      accumulate(shared_.items.items[item_state.index()], shared_.notes[item_state.index()]);
      shared_.items.close(item_state);
    }
  }

 private:
  static constexpr int kChannels = Shared<kConfig>::kHalfChannels;
  static constexpr int kGemmChannels = 128;  // a wider wgmma does not compile for a CTA this large
  static constexpr int kGemms = kChannels / kGemmChannels;
  using Accumulator = tile::Fragment<kGemmChannels>;

  // Without key lists one PV warp makes the items, since between items it has registers to spare. It is the warp whose
  // rows are the likeliest to be padding, in the warpgroup that starts later.
  HEEDFUL_DEVICE bool schedules() const {
    return !kConfig.listed && pv_group_ == kPvGroups - 1 && first_row_ == kRows - tile::kWarpRows;
  }

  HEEDFUL_DEVICE void accumulate(const core::WorkItem& item, const ItemNotes& notes) {
    convert_next();
    skipped_phases_ ^= 1U << tile_.stage.index();
    tile_.advance();  // past the stage that holds Q
    tile::SegmentTotals<kChannels / 2> totals;
    core::SoftmaxState states[tile::kLaneRows];
    int left = arch::warp_max(item.tiles.count());
    do {
#pragma unroll
      for (Accumulator& acc : acc_) acc.clear();
      do {
        add_tile(left == 1);
      } while (--left % kSegmentTiles != 0);
#pragma unroll
      for (int row = 0; row < tile::kLaneRows; ++row) states[row] = notes.states[first_row_ + tile::row_in_warp(row)];
      const int all_tiles = arch::warp_max(item.tiles.count());
      if (all_tiles <= kSegmentTiles) break;
      const auto merge_weights = totals.add_states(states, all_tiles - left <= kSegmentTiles);
#pragma unroll
      for (int gemm = 0; gemm < kGemms; ++gemm) {
        totals.add_values(acc_[gemm].values, merge_weights, gemm * kGemmChannels / 2);
      }
    } while (left > 0);
    store_rows(item, notes, states);
  }

  HEEDFUL_DEVICE void add_tile(bool is_last) {
    if (!is_last) convert_next();
    shared_.probs_ready[tile_.stage.index()][pv_group_].wait(tile_.stage.phase() ^
                                                             ((skipped_phases_ >> tile_.stage.index()) & 1U));
    rescale_acc();
    gemm_pv();
    arch::Barrier& empty = shared_.empty[tile_.stage.index()][pv_group_];
    if constexpr (kConfig.fp8_cache || kConfig.listed) {  // these never multicast, and have no register for the lane
      if (arch::elect_one()) empty.arrive();
    } else {
      release(empty, parameters_.cluster);
    }
    tile_.advance();
  }

  HEEDFUL_DEVICE void convert_next() {
    if constexpr (kConfig.fp8_cache) convert_next_fp8();
    if constexpr (kConfig.records) convert_next_records();
  }

  HEEDFUL_DEVICE void convert_next_records() {
    static_assert(kConfig.halves % kPvGroups == 0, "A tile's halves must be neighbours.");
    constexpr int kPanelsAhead = 2;  // There are no registers for more.
    TileState<kConfig> next = tile_;
    next.advance();
    const int round = (pv_group_ * kWarpgroupWarps) + (first_row_ / tile::kWarpRows);
    shared_.wait_for_stage(next.stage);
    shared_.landing.at->template convert<kConfig.type, kPanelsAhead>(landed_, round, call_.problem.v.dtype,
                                                                     shared_.halves[next.half(0)].bytes,
                                                                     shared_.ropes[next.stage.index()].bytes);
    landed_.advance();
    arch::fence_async_proxy();
    __syncwarp();
    if (arch::elect_one()) {
      for (arch::Barrier& full : shared_.full[next.stage.index()]) full.arrive();
    }
  }

  HEEDFUL_DEVICE void convert_next_fp8() {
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
    // The shuffle hides that this is the lane, or it and every chunk's offset would take a register each.
    const auto row = static_cast<int>(__shfl_sync(arch::kAllLanes, threadIdx.x, threadIdx.x) % arch::kWarpThreads);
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

  HEEDFUL_DEVICE void rescale_acc() {
    const float2 both = shared_.corrections[tile_.stage.index()][threadIdx.x % kWarpgroupThreads / tile::kQuadLanes];
    const float factors[] = {both.x, both.y};
    if (!__any_sync(arch::kAllLanes, factors[0] != 1.0F || factors[1] != 1.0F)) return;
#pragma unroll
    for (Accumulator& acc : acc_) acc.scale_rows(factors);
  }

  HEEDFUL_DEVICE void gemm_pv() {
    constexpr int kPanelBytes = Shared<kConfig>::Half::kPanelBytes;
    constexpr int kBytesPerChannel = kPanelBytes / (arch::kPanelRowBytes / 2);
    const auto probs = arch::SharedOperand::at(shared_.ropes[tile_.stage.index()].address());
    const auto latents = arch::SharedOperand::at(shared_.halves[tile_.half(pv_group_)].address(), kPanelBytes);
    arch::wgmma_fence();
#pragma unroll
    for (int index = 0; index < kGemms * (2 * kTileKeys / arch::kStepBytes); ++index) {
      const int step = index / kGemms;
      const int gemm = index % kGemms;
      arch::wgmma<kConfig.type, arch::Along::kN>(
          acc_[gemm].values, probs.advanced(arch::step_along_rows<typename Shared<kConfig>::Ropes>(step)),
          latents.advanced((gemm * kGemmChannels * kBytesPerChannel) + arch::step_down_rows(step)), true);
    }
    arch::wgmma_commit();
#pragma unroll
    for (Accumulator& acc : acc_) arch::wgmma_wait<0>(acc.values);
  }

  HEEDFUL_DEVICE void store_rows(const core::WorkItem& item, const ItemNotes& notes,
                                 const core::SoftmaxState (&states)[tile::kLaneRows]) {
    const tile::WarpRows rows = gpu::rows_from(call_, arch::uniform(first_row_));
    if (rows.first_row >= gpu::count_live_rows(item, call_.packing())) return;
    if (item.is_split()) {
      return store_each([&](Accumulator& acc, int first_channel) {
        gpu::store_partial<!kConfig.listed>(
            acc, [&](int row) { return states[row]; }, call_, item, rows, first_channel);
      });
    }
    const float* const own = notes.row_factors + rows.first_row;
    const float factors[] = {own[tile::row_in_warp(0)], own[tile::row_in_warp(1)]};
    store_each([&](Accumulator& acc, int first_channel) {
      gpu::store_output<true>(acc, factors, call_, item, rows, first_channel);
    });
  }

  // Fetching a store's code takes longer than running it, so both accumulators go through one copy.
  template <class Store>
  HEEDFUL_DEVICE void store_each(Store store) {
    static_assert(kGemms <= 2);
#pragma unroll 1
    for (int gemm = 0; gemm < kGemms; ++gemm) {
      store(acc_[0], (pv_group_ * kChannels) + (gemm * kGemmChannels));
      acc_[0] = acc_[kGemms - 1];
    }
  }

  const Parameters& parameters_;
  const gpu::Call& call_;
  Shared<kConfig>& shared_;
  const int pv_group_;
  const int first_row_;
  TileState<kConfig> tile_;
  // A stage that holds Q skips a phase of `probs_ready`. A stage's bit is set if it has skipped an odd number.
  uint32_t skipped_phases_ = 0;
  Fp8State<Shared<kConfig>::kFp8Stages> fp8_;
  PipelineState<1> landed_;
  Accumulator acc_[kGemms];
};

}  // namespace heedful::sm90::mla
