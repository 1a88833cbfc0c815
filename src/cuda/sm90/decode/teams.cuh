// How the consumer warps divide an item. A team holds all the rows and channels of a KV head, a slab of 16 rows and up
// to 128 channels to a warp. Teams take the item's steps in turn: its tiles, and within each its KV heads.
#pragma once

#include "cuda/sm90/decode/shared.cuh"

namespace heedful::sm90::decode {

template <Config kConfig>
struct Teams {
  int head_rows;  // the live rows of a KV head
  int log_warps;  // of a team
  int log_kv_heads;

  static HEEDFUL_DEVICE Teams of(const core::WorkItem& item, const plan::DecodeSchedule& schedule) {
    const int rows = gpu::count_live_rows(item, schedule.packing) >> schedule.log_kv_heads;
    const int warps = core::max(core::ceil_div(rows, kMTileRows), 1) * kConfig.channel_warps();
    return {rows, 32 - __clz(warps - 1), schedule.log_kv_heads};
  }

  HEEDFUL_DEVICE int count() const { return kConsumerWarps >> log_warps; }
  HEEDFUL_DEVICE int team_of(int warp) const { return warp >> log_warps; }
  HEEDFUL_DEVICE int kv_head_of(int warp) const { return team_of(warp) & ((1 << log_kv_heads) - 1); }
  // Among its KV head's.
  HEEDFUL_DEVICE int first_row_of(int warp) const {
    return (warp & ((1 << log_warps) - 1)) / kConfig.channel_warps() * kMTileRows;
  }
  static HEEDFUL_DEVICE int first_channel_of(int warp) {
    return warp % kConfig.channel_warps() * kConfig.warp_channels();
  }
  HEEDFUL_DEVICE int warp_of(int team, int row, int channel) const {
    return (team << log_warps) + (row / kMTileRows * kConfig.channel_warps()) + (channel / kConfig.warp_channels());
  }
};

HEEDFUL_DEVICE int consumer_thread() { return static_cast<int>(threadIdx.x) - (kProducerWarps * arch::kWarpThreads); }

// A barrier of all consumers, which also says whether `condition` holds in any.
HEEDFUL_DEVICE bool sync_consumers(bool condition = false) {
  return arch::named_barrier_any(1, kConsumerThreads, condition);
}

}  // namespace heedful::sm90::decode
