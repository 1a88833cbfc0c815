// The end of an item: the teams' results become output, or a part in the workspace. Unless the workers merge
// together, the one that writes a block's last part merges them all.
#pragma once

#include "cuda/common/parts.cuh"
#include "cuda/common/shared_counter.cuh"
#include "cuda/sm90/decode/teams.cuh"

namespace heedful::sm90::decode {

// Whether this thread draws from the meetings' counters. The last warp is the likeliest to have no tiles.
HEEDFUL_DEVICE bool counts() { return consumer_thread() == kConsumerThreads - 1; }

// For all consumer warps together.
template <Config kConfig>
class Finisher {
 public:
  HEEDFUL_DEVICE Finisher(const Parameters& parameters, Shared<kConfig>& shared, const gpu::DecodeItem& item,
                          Teams<kConfig> teams, int warp)
      : parameters_(parameters), call_(parameters.call), shared_(shared), item_(item), teams_(teams), warp_(warp) {
    if (item.part.is_whole()) return;
    meeting_ = shared.stretch.meeting_of(parameters.call, item);
    // Now, while the first tiles are still on their way.
    if (!counts()) return;
    if constexpr (kConfig.merges_together) {
      shared.own_parts.add(parameters.counters, call_, {meeting_, item.work}, shared.stretch.start_time);
    } else {
      parameters.counters[meeting_.counter].join(meeting_.parts, shared.stretch.start_time);
    }
  }

  // Follows the warps' writes to shared.results.
  HEEDFUL_DEVICE void finish(bool spoiled) {
    sync_consumers();
    merge_teams(spoiled || item_.work.spoiled != 0);
    if (!kConfig.merges_together && !item_.part.is_whole() && wrote_last_part()) {
      gpu::PartMerger<arch::kWarpThreads, 1>(call_, item_.work, meeting_).run({warp_, kConsumerWarps});
    }
    gpu::fill_empty_rows(call_, item_, {warp_, kConsumerWarps});
  }

 private:
  static constexpr int kGroups = kConfig.dim / tile::kGroupChannels;

  HEEDFUL_DEVICE void merge_teams(bool spoiled) const {
    const int busy_teams = min(item_.tiles.count, teams_.count() >> teams_.log_kv_heads);  // of each KV head
#pragma unroll 1
    for (int index = consumer_thread(); index < (teams_.head_rows << teams_.log_kv_heads) * kGroups;
         index += kConsumerThreads) {
      const int row = index / kGroups;
      const int group = index % kGroups;
      const int channel = group * tile::kGroupChannels;
      const int kv_head = teams_.log_kv_heads == 0 ? 0 : row / teams_.head_rows;
      const int own_row = row - (kv_head * teams_.head_rows);
      const auto result_of = [&](int turn) -> auto& {
        const int team = (turn << teams_.log_kv_heads) + kv_head;
        return shared_.results[teams_.warp_of(team, own_row, channel)][own_row % kSlabRows];
      };
      gpu::finish_group(call_, item_, meeting_.slot(meeting_.own), {row, group}, busy_teams, result_of, spoiled);
    }
  }

  HEEDFUL_DEVICE bool wrote_last_part() const {
    sync_consumers();
    return sync_consumers(counts() && parameters_.counters[meeting_.counter].draw(meeting_.parts, call_.errors) ==
                                          meeting_.parts - 1);
  }

  const Parameters& parameters_;
  const gpu::DecodeCall& call_;
  Shared<kConfig>& shared_;
  const gpu::DecodeItem& item_;
  const Teams<kConfig> teams_;
  const int warp_;
  plan::Meeting meeting_{};
};

}  // namespace heedful::sm90::decode
