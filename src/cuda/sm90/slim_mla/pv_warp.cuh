// One of the slim MLA kernel's PV warps: PV for a quarter of the channels.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/sm90/slim_mla/shared.cuh"
#include "cuda/tile/warp_gemms.cuh"

namespace heedful::sm90::slim_mla {

template <Config kConfig>
class PvWarp {
 public:
  HEEDFUL_DEVICE PvWarp(const gpu::Call& call, Shared<kConfig>& shared, int warp)
      : call_(call), shared_(shared), warp_(warp) {}

  HEEDFUL_DEVICE void run() {
    shared_.items.each([&](const core::WorkItem& item) {
      accumulate(arch::uniform(item.tiles.count()));
      gpu::store_rows<true, !kConfig.listed>(acc_[0], states_, call_, item, gpu::rows_from(call_, 0),
                                             warp_ * kChannels);
    });
  }

 private:
  static constexpr int kChannels = kLatent / kPvWarps;

  HEEDFUL_DEVICE void accumulate(int tiles) {
    constexpr int kTiles = kSegmentTiles<kConfig>;
    tile::SegmentTotals<kChannels / 2> totals;
    int done = 0;
    do {
      acc_[0].clear();
#pragma unroll 1
      for (int left = min(tiles - done, kTiles); left > 0; --left) add_tile(left == 1);
      if (tiles > kTiles) totals.add(states_, acc_[0].values, done == 0);
      done += kTiles;
    } while (done < tiles);
  }

  HEEDFUL_DEVICE void add_tile(bool ends_segment) {
    shared_.probs_ready[stage_.index()].wait(stage_.phase());
    const auto& notes = shared_.probs[stage_.index()];
    const tile::OperandA<kConfig.tile_keys()> probs[] = {notes.read()};
    const float2 both = notes.corrections[arch::lane()];
    if (ends_segment) {
#pragma unroll
      for (int row = 0; row < tile::kLaneRows; ++row) states_[row] = notes.states[arch::lane()][row];
    }
    if (__any_sync(arch::kAllLanes, both.x != 1.0F || both.y != 1.0F)) acc_[0].scale_rows({both.x, both.y});
    tile::gemm_pv<kConfig.type>(acc_, probs, shared_.tiles[stage_.index()], {0, 0, warp_ * kChannels});
    __syncwarp();
    if (arch::lane() == 0) shared_.barriers[stage_.index()].empty.arrive();
    stage_.advance();
  }

  const gpu::Call& call_;
  Shared<kConfig>& shared_;
  const int warp_;
  PipelineState<kConfig.stages()> stage_;
  core::SoftmaxState states_[tile::kLaneRows];
  tile::Fragment<kChannels> acc_[1];
};

}  // namespace heedful::sm90::slim_mla
