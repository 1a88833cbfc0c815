// How the consumer warps divide an item. A team is the warps that together hold all rows and channels of one KV head;
// each has an M tile of 16 rows and up to 128 channels. A step is one tile of one KV head. Steps are ordered by tile
// and then by KV head, and teams take them round-robin.
#pragma once

#include "cuda/sm90/decode/shared.cuh"

namespace heedful::sm90::decode {

template <Config kConfig>
struct Teams {
  int head_rows;  // a KV head's rows, without padding
  int log_warps;  // log2 of the warps in a team
  int log_kv_heads;

  static HEEDFUL_DEVICE Teams of(const core::WorkItem& item, const plan::DecodeSchedule& schedule) {
    const int rows = gpu::count_live_rows(item, schedule.packing) >> schedule.log_kv_heads;
    const int warps = core::max(core::ceil_div(rows, kMTileRows), 1) * kConfig.channel_warps();
    return {rows, 32 - __clz(warps - 1), schedule.log_kv_heads};
  }

  HEEDFUL_DEVICE int count() const { return kConsumerWarps >> log_warps; }
  HEEDFUL_DEVICE int team_of(int warp) const { return warp >> log_warps; }
  HEEDFUL_DEVICE int kv_head_of(int warp) const { return team_of(warp) & ((1 << log_kv_heads) - 1); }
  // The row is counted within the warp's KV head.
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

// Synchronises all consumers, and returns whether `condition` holds in any of them.
HEEDFUL_DEVICE bool sync_consumers(bool condition = false) {
  return arch::named_barrier_any(1, kConsumerThreads, condition);
}

}  // namespace heedful::sm90::decode
