// The decode kernel's epilogue: it merges the teams' results into the output, or into a partial in the workspace.
// Unless the combine is cooperative, the CTA that writes a split group's last partial combines them all.
#pragma once

#include "cuda/common/partials.cuh"
#include "cuda/common/shared_counter.cuh"
#include "cuda/sm90/decode/teams.cuh"

namespace heedful::sm90::decode {

// One thread updates the split groups' counters. It is in the last warp, which is the likeliest to have no tiles.
HEEDFUL_DEVICE bool is_counter_thread() { return consumer_thread() == kConsumerThreads - 1; }

// All consumer warps run this together.
template <Config kConfig>
class Epilogue {
 public:
  HEEDFUL_DEVICE Epilogue(const Parameters& parameters, Shared<kConfig>& shared, const gpu::DecodeItem& item,
                          Teams<kConfig> teams, int warp)
      : parameters_(parameters), call_(parameters.call), shared_(shared), item_(item), teams_(teams), warp_(warp) {
    if (item.split.is_whole()) return;
    split_group_ = shared.range.split_group_of(parameters.call, item);
    // Joining the counter now overlaps with the loads of the first tiles.
    if (!is_counter_thread()) return;
    if constexpr (kConfig.cooperative_combine) {
      shared.own_partials.add(parameters.counters, call_, {split_group_, item.work}, shared.range.start_time);
    } else {
      parameters.counters[split_group_.counter].join(split_group_.splits, shared.range.start_time);
    }
  }

  // Each warp calls this after it has written shared.results.
  HEEDFUL_DEVICE void finish(bool poisoned) {
    sync_consumers();
    merge_teams(poisoned || item_.work.poisoned != 0);
    if (!kConfig.cooperative_combine && !item_.split.is_whole() && wrote_last_partial()) {
      gpu::Combiner<arch::kWarpThreads, 1>(call_, item_.work, split_group_).run({warp_, kConsumerWarps});
    }
    gpu::fill_empty_rows(call_, item_, {warp_, kConsumerWarps});
  }

 private:
  static constexpr int kVecs = kConfig.dim / tile::kAccVecChannels;

  HEEDFUL_DEVICE void merge_teams(bool poisoned) const {
    const int busy_teams = min(item_.tiles.count, teams_.count() >> teams_.log_kv_heads);  // per KV head
#pragma unroll 1
    for (int index = consumer_thread(); index < (teams_.head_rows << teams_.log_kv_heads) * kVecs;
         index += kConsumerThreads) {
      const int row = index / kVecs;
      const int vec = index % kVecs;
      const int channel = vec * tile::kAccVecChannels;
      const int kv_head = teams_.log_kv_heads == 0 ? 0 : row / teams_.head_rows;
      const int own_row = row - (kv_head * teams_.head_rows);
      const auto result_of = [&](int index_in_head) -> auto& {
        const int team = (index_in_head << teams_.log_kv_heads) + kv_head;
        return shared_.results[teams_.warp_of(team, own_row, channel)][own_row % kMTileRows];
      };
      gpu::finish_vec(call_, item_, split_group_.partial(split_group_.own), {row, vec}, busy_teams, result_of,
                      poisoned);
    }
  }

  HEEDFUL_DEVICE bool wrote_last_partial() const {
    sync_consumers();
    return sync_consumers(is_counter_thread() && parameters_.counters[split_group_.counter].draw(
                                                     split_group_.splits, call_.errors) == split_group_.splits - 1);
  }

  const Parameters& parameters_;
  const gpu::DecodeCall& call_;
  Shared<kConfig>& shared_;
  const gpu::DecodeItem& item_;
  const Teams<kConfig> teams_;
  const int warp_;
  plan::SplitGroup split_group_{};
};

}  // namespace heedful::sm90::decode
