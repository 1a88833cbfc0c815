// How the planner chooses the splits of one kernel's blocks, by their real lengths.
//
// A candidate is a cap on a task's tiles: a longer block gets the fewest equal splits that keep under it. For 8 blocks
// of 40 tiles and one of 400, with 8 groups on 132 SMs, a cap of 50 gives 128 items that end together. Chains have one
// more candidate, stream-K, which lays all tiles end to end and gives each chain an equal range of them.
//
// A queue also has candidates with a *tail*: a few blocks get a much smaller cap, and their splits run last. Of 204
// equal items on 66 clusters, 6 would otherwise have a fourth wave to themselves.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/lookups.hpp"
#include "plan/memory.hpp"
#include "plan/route.hpp"

namespace heedful::plan {

// One kernel's blocks, and their sums.
struct Blocks {
  const int32_t* first_blocks;  // of each sequence
  BlockRecord* records;
  int32_t count;
  int32_t longest;  // in tiles
  int64_t tiles;
  uint32_t distinct_tiles;  // those that come from DRAM, not L2
  uint32_t tokens;
};

inline constexpr int32_t kCaps = 64;

// Returns the inverted time, with a candidate's number in its low bits. So the largest key is the quickest's.
HEEDFUL_RULE int32_t quickest_key(float time, int32_t number) {
  return (~__builtin_bit_cast(int32_t, time) & core::kMaxTokens & -kCaps) | number;
}

// One candidate.
struct Cap {
  int32_t tiles;           // 0 for stream-K
  int32_t tail_tiles = 0;  // the cap of the blocks that start before `tail_end` on the line of all tiles
  int64_t tail_end = 0;

  HEEDFUL_RULE bool is_stream_k() const { return tiles == 0; }
  HEEDFUL_RULE int32_t splits_of(const BlockRecord& block) const {
    const int32_t own = block.position < tail_end ? tail_tiles : tiles;
    return block.tiles <= own ? 1 : core::ceil_div(block.tiles, own);
  }
};
inline constexpr int32_t kStreamK = 0;

// The tasks that one cap makes. Their lengths go into bins, from which the last wave can be priced.
struct CapTally {
  static constexpr int32_t kBins = 16;

  int32_t split_tasks;
  int32_t partial_tokens;
  int32_t counts[kBins];   // NOLINT(modernize-avoid-c-arrays)
  int32_t longest[kBins];  // NOLINT(modernize-avoid-c-arrays)
  int32_t padding;         // an odd number of words spreads the tallies over the banks of shared memory
};

struct SplitLimits {
  int32_t clusters;
  int32_t chains;
  int32_t split_tasks;
  int32_t partial_tokens;
  bool allows_tail;
};

class SplitChoice {
 public:
  HEEDFUL_RULE SplitChoice(const ListRoute& list, const Blocks& blocks, SplitLimits limits)
      : list_(list), blocks_(blocks), limits_(limits), follows_chains_(list.dispatch == Dispatch::kChains) {}

  static HEEDFUL_RULE Load whole_load(const ListRoute& list, const Blocks& blocks) {
    return {.groups = static_cast<float>(list.tiling.groups.value()),
            .tasks = static_cast<float>(blocks.count),
            .tiles = static_cast<float>(blocks.tiles),
            .distinct_tiles = static_cast<float>(blocks.distinct_tiles),
            .tokens = static_cast<float>(blocks.tokens),
            .split_tasks = 0,
            .partial_tokens = 0,
            .span = 0};
  }

  // Starting an item costs as much as so many tiles, which stream-K therefore adds to each block.
  HEEDFUL_RULE int32_t start_tiles() const {
    const Costs& costs = list_.costs;
    const float tile = core::max(costs.busy_tile, costs.dram_tile * static_cast<float>(limits_.chains));
    return static_cast<int32_t>(ceilf((costs.item / tile) - 0.5F));
  }

  HEEDFUL_RULE int64_t range_tiles() const {
    return core::ceil_div<int64_t>(blocks_.tiles + (int64_t{blocks_.count} * start_tiles()), limits_.chains);
  }

  // queries_of(block) gives a block's queries. `best` and `tallies` are shared scratch.
  template <class Team, class QueriesOf>
  HEEDFUL_RULE Cap choose(Team& team, int32_t& best, CapTally* tallies, QueriesOf queries_of) const {
    constexpr int32_t kTallyThreads = 8;  // for each cap
    if (follows_chains_ && blocks_.count > limits_.chains) return {kStreamK};
    if (!follows_chains_ && !queue_may_gain()) return {blocks_.longest};

    team.each(kCaps, [&](int32_t number) {
      tallies[number] = {};
      if (number == 0) best = 0;
    });
    team.each(kCaps * kTallyThreads, [&](int32_t index) {
      tally(team, tallies[index % kCaps], cap(index % kCaps), {index / kCaps, kTallyThreads}, queries_of);
    });
    team.each(kCaps, [&](int32_t number) {
      const float time = follows_chains_ && number == 0 ? stream_k_time() : time_of(tallies[number]);
      team.raise(best, quickest_key(time, number));
    });
    if (follows_chains_ && best % kCaps == 0) return {kStreamK};
    return cap(best % kCaps);
  }

 private:
  // The tiles that each cluster would get if the work were shared equally.
  HEEDFUL_RULE float even_tiles() const {
    const auto groups = static_cast<float>(list_.tiling.groups.value());
    return static_cast<float>(blocks_.tiles) * (follows_chains_ ? 1.0F / static_cast<float>(limits_.chains)
                                                                : groups / static_cast<float>(limits_.clusters));
  }

  // Splits can save no more than the longest block's excess, and about half an item at the end.
  HEEDFUL_RULE bool queue_may_gain() const {
    // The search itself takes time for each block, which a call with no plan must pay.
    const float least_time = 5 + (0.06F * static_cast<float>(blocks_.count));
    const float least_share = limits_.allows_tail ? 1.0F / 32 : 1.0F / 8;
    const auto longest = static_cast<float>(blocks_.longest);
    const float tiles = longest - (core::min(longest, even_tiles()) / 2);
    return tiles * list_.costs.lone_tile > least_time && tiles > least_share * even_tiles();
  }

  // Caps rise in steps of 5%, from those that fill four waves of a queue or one of chains. The last splits nothing.
  HEEDFUL_RULE Cap cap(int32_t number) const {
    constexpr float kLog2Step = 0.07F;
    constexpr int32_t kTails = 24;
    const auto whole = [&](float tiles, int32_t least) {
      const float most = static_cast<float>(blocks_.longest);
      return core::min(core::max(static_cast<int32_t>(core::min(ceilf(tiles), most)), least), blocks_.longest);
    };
    if (number == kCaps - 1) return {blocks_.longest};
    if (const int32_t tail = number - (kCaps - 1 - kTails); !follows_chains_ && tail >= 0) {
      if (!limits_.allows_tail) return {blocks_.longest};
      // The tail is a quarter to a 32nd of the work, in one to three waves. The other blocks are capped at one wave or
      // two.
      const int32_t log_share = 2 + (tail % 4);
      const int32_t waves = 1 + (tail / 4 % 3);
      const int32_t other_waves = 1 + (tail / 12);
      return {whole(even_tiles() / static_cast<float>(other_waves), 1),
              whole(even_tiles() / static_cast<float>(waves << log_share), 1), blocks_.tiles >> log_share};
    }
    const float least = even_tiles() * (follows_chains_ ? 0.95F : 0.22F);
    return {whole(least * exp2f(kLog2Step * static_cast<float>(number)),
                  follows_chains_ ? core::max(number, 1) : core::min(number + 1, 8))};
  }

  // Neighbouring blocks mostly fall into one bin, so a thread takes a run of them and adds up each bin's in registers.
  template <class Team, class QueriesOf>
  HEEDFUL_RULE void tally(Team& team, CapTally& tally, const Cap& cap, core::Slice slice, QueriesOf queries_of) const {
    const int32_t each = core::ceil_div(blocks_.count, slice.count);
    const int32_t end = core::min(each * (slice.index + 1), blocks_.count);
    const float to_bin = (CapTally::kBins - 0.5F) / static_cast<float>(core::max(cap.tiles, cap.tail_tiles));
    int32_t split_tasks = 0;
    int32_t partial_tokens = 0;
    int32_t bin = 0;
    int32_t count = 0;
    int32_t longest = 0;
    HEEDFUL_ONE_COPY
    for (int32_t block = each * slice.index; block < end; ++block) {
      const int32_t splits = cap.splits_of(blocks_.records[block]);
      int32_t tiles = blocks_.records[block].tiles;
      if (splits > 1) {
        tiles = core::ceil_div(tiles, splits);
        split_tasks += splits;
        partial_tokens += splits * queries_of(block);
      }
      const auto own_bin = static_cast<int32_t>(to_bin * static_cast<float>(tiles));
      if (own_bin != bin && count != 0) {
        team.add(tally.counts[bin], count);
        team.raise(tally.longest[bin], longest);
        count = longest = 0;
      }
      bin = own_bin;
      count += splits;
      longest = core::max(longest, tiles);
    }
    if (count == 0) return;
    team.add(tally.counts[bin], count);
    team.raise(tally.longest[bin], longest);
    team.add(tally.split_tasks, split_tasks);
    team.add(tally.partial_tokens, partial_tokens);
  }

  HEEDFUL_RULE float time_of(const CapTally& tally) const {
    int32_t tasks = 0;
    for (const int32_t count : tally.counts) tasks += count;
    if (tally.split_tasks > limits_.split_tasks || tally.partial_tokens > limits_.partial_tokens ||
        (follows_chains_ && tasks > limits_.chains)) {
      return core::kInfinity;
    }
    Load load = whole_load(list_, blocks_);
    load.tasks = static_cast<float>(tasks);
    load.split_tasks = static_cast<float>(tally.split_tasks);
    load.partial_tokens = static_cast<float>(tally.partial_tokens);
    float items = 0;
    float tiles = 0;
    HEEDFUL_ONE_COPY
    for (int32_t bin = CapTally::kBins - 1; bin >= 0; --bin) {
      if (tally.counts[bin] == 0) continue;
      const auto length = static_cast<float>(tally.longest[bin]);
      const bool follows_longer = items > 0;
      items += static_cast<float>(tally.counts[bin]) * load.groups;
      tiles += static_cast<float>(tally.counts[bin]) * load.groups * length;
      // After items of other lengths the clusters are out of step, so the last ends half an item after the mean.
      if (const auto clusters = static_cast<float>(limits_.clusters); follows_longer && items > clusters) {
        load.span = core::max(load.span, ((tiles / clusters) + (length / 2)) * list_.costs.busy_tile +
                                             (items / clusters * list_.costs.item));
      }
      load.span =
          core::max(load.span, span_of(list_.costs, items, length, load.split_tasks / load.tasks, limits_.clusters));
    }
    return price(list_.costs, load, limits_.clusters);
  }

  HEEDFUL_RULE float stream_k_time() const {
    Load load = whole_load(list_, blocks_);
    const auto cuts = static_cast<float>(limits_.chains - 1);
    load.split_tasks = cuts + core::min(cuts, load.tasks);
    load.partial_tokens = load.split_tasks * load.tokens / load.tasks;
    load.tasks += cuts;
    // Some chain crosses from one block into the next, and so starts two items.
    load.span = span_of(list_.costs, load.groups * static_cast<float>(limits_.chains),
                        static_cast<float>(range_tiles()), 2, limits_.clusters) +
                list_.costs.item;
    return price(list_.costs, load, limits_.clusters);
  }

  const ListRoute& list_;
  const Blocks& blocks_;
  const SplitLimits limits_;
  const bool follows_chains_;
};

}  // namespace heedful::plan
