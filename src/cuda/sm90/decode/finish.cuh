// The end of an item: the teams' results become output, or a part in the workspace. The worker that writes a block's
// last part reads them all back, shared among its teams as tiles were, and ends the same way.
#pragma once

#include "cuda/common/shared_counter.cuh"
#include "cuda/sm90/decode/teams.cuh"
#include "cuda/tile/merge.cuh"

namespace heedful::sm90::decode {

// For all consumer warps together.
template <Config kConfig>
class Finisher {
 public:
  HEEDFUL_DEVICE Finisher(const Parameters& parameters, Shared<kConfig>& shared, const Item& item, Teams<kConfig> teams,
                          int warp)
      : parameters_(parameters),
        problem_(parameters.problem),
        shared_(shared),
        item_(item),
        teams_(teams),
        warp_(warp) {
    if (item.part.is_whole()) return;
    meeting_ = plan::find_meeting(parameters.cut, item.part, item.column, shared.stretch.total, shared.stretch.length);
    // Now, while the first tiles are still on their way.
    if (counts()) parameters.counters[meeting_.counter].join();
  }

  // Follows the warps' writes to shared.results.
  HEEDFUL_DEVICE void finish(bool spoiled) {
    int busy_teams = item_.tiles.count;
#pragma unroll 1
    for (bool to_output = item_.part.is_whole();; to_output = true) {
      sync_consumers();
      merge_teams(min(busy_teams, teams_.count()), spoiled, to_output);
      if (to_output || !wrote_last_part()) break;
      read_parts();
      busy_teams = meeting_.parts;
    }
    if (item_.work.first_query == 0 && item_.part.first == 0) fill_empty_rows();
  }

 private:
  static constexpr int kGroups = kConfig.dim / tile::kGroupChannels;
  static constexpr int kWarpGroups = kConfig.warp_channels() / tile::kGroupChannels;

  // The last warp is the likeliest to have no tiles.
  static HEEDFUL_DEVICE bool counts() { return consumer_thread() == kConsumerThreads - 1; }

  HEEDFUL_DEVICE float* part_row(int32_t part, int row) const {
    const int64_t index = (int64_t{meeting_.slot(part)} * parameters_.slot_rows) + row;
    return parameters_.slots + (index * part_row_floats(problem_.shape.dim_v));
  }

  HEEDFUL_DEVICE void merge_teams(int busy_teams, bool spoiled, bool to_output) const {
#pragma unroll 1
    for (int index = consumer_thread(); index < teams_.live_rows * kGroups; index += kConsumerThreads) {
      const int row = index / kGroups;
      const int group = index % kGroups;
      const int channel = group * tile::kGroupChannels;
      if (channel >= problem_.shape.dim_v) continue;
      tile::MergedGroup merged;
      merged.add_parts<kConsumerWarps / kConfig.channel_warps()>(busy_teams, group % kWarpGroups, [&](int team) {
        return shared_.results[teams_.warp_of(team, row, channel)][row % kSlabRows];
      });
      if (spoiled) merged.state.sum = core::kNaN;
      if (to_output) {
        const tile::WarpRows rows{parameters_.packing, problem_.rules, 0, 0};
        merged.store_output(problem_, item_.work, rows.at(item_.work, row), group);
      } else {
        merged.store_part(part_row(meeting_.own, row), group);
      }
    }
  }

  HEEDFUL_DEVICE bool wrote_last_part() const {
    sync_consumers();
    return sync_consumers(counts() &&
                          parameters_.counters[meeting_.counter].draw(meeting_.parts) == meeting_.parts - 1);
  }

  // A warp takes four rows at once, and each lane four groups of one row, so that all loads are in flight together.
  HEEDFUL_DEVICE void read_parts() const {
    constexpr int kRowLanes = 8;
    constexpr int kLaneGroups = kWarpGroups / kRowLanes;
    const int first_row = teams_.first_row_of(warp_);
    const int first_group = teams_.first_channel_of(warp_) / tile::kGroupChannels;
    const int last_group = (problem_.shape.dim_v - 1) / tile::kGroupChannels;
    const auto group_of = [](int index) { return (index * kRowLanes) + (arch::lane() % kRowLanes); };
#pragma unroll 1
    for (int row = arch::lane() / kRowLanes; row < min(kSlabRows, teams_.live_rows - first_row);
         row += arch::kWarpThreads / kRowLanes) {
      tile::MergedGroup merged[kLaneGroups];
#pragma unroll 1
      for (int part = teams_.team_of(warp_); part < meeting_.parts; part += kPartsAtOnce * teams_.count()) {
        const int count = (meeting_.parts - part + teams_.count() - 1) >> (__ffs(teams_.count()) - 1);
#pragma unroll
        for (int index = 0; index < kLaneGroups; ++index) {
          merged[index].template add_parts<kPartsAtOnce>(
              count, min(first_group + group_of(index), last_group),
              [&](int step) { return part_row(part + (step * teams_.count()), first_row + row); });
        }
      }
#pragma unroll
      for (int index = 0; index < kLaneGroups; ++index)
        merged[index].store_part(shared_.results[warp_][row], group_of(index));
    }
  }

  // Those after the sequence's queries.
  HEEDFUL_DEVICE void fill_empty_rows() const {
    const core::WorkItem& work = item_.work;
    const int groups = core::ceil_div(problem_.shape.dim_v, tile::kGroupChannels);
#pragma unroll 1
    for (uint32_t query = work.len_q + warp_; query < work.rows.count; query += kConsumerWarps) {
#pragma unroll 1
      for (int index = arch::lane(); index < parameters_.packing.heads * groups; index += arch::kWarpThreads) {
        const tile::Row row{.head = work.first_head + (index / groups),
                            .out_token = work.rows.start + static_cast<int32_t>(query),
                            .live = false,
                            .stored = true};
        tile::MergedGroup{}.store_output(problem_, work, row, index % groups);
      }
    }
  }

  static constexpr int kPartsAtOnce = 4;

  const Parameters& parameters_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  const Item& item_;
  const Teams<kConfig> teams_;
  const int warp_;
  plan::Meeting meeting_{};
};

}  // namespace heedful::sm90::decode
