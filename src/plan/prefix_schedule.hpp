// Divides a step's shared prefixes and its sequences' own keys among the chains.
//
// A prefix's stacks must read each tile at about the same time, or L2 would have lost it. So all get the same equal
// splits, which are dealt round the chains, and which the chains take first. The own keys then fill every chain to one
// level, by stream-K. The cheapest splits are mostly as long as that level. Some chains then multiply prefixes, which
// the tensor cores bound, while the others read own keys, which memory bounds.
#pragma once

#include <cmath>
#include <cstdint>

#include "plan/line.hpp"
#include "plan/prefixes.hpp"
#include "plan/split_choice.hpp"

namespace heedful::plan {

// NOLINTBEGIN(modernize-avoid-c-arrays)
struct ScheduleScratch {
  static constexpr int32_t kChains = 448;

  Range ranges[kChains];
  int32_t rooms[kChains];  // what a chain has left of the level, in 16ths of a microsecond
  int32_t best;
};
// NOLINTEND(modernize-avoid-c-arrays)

// All times are a chain's.
class PrefixSchedule {
 public:
  // `own` are the sequences' blocks, without their shared keys.
  HEEDFUL_RULE PrefixSchedule(const ListRoute& route, const Blocks& own, Prefix* prefixes, int32_t count,
                              int32_t chains)
      : route_(route),
        own_(own),
        prefixes_(prefixes),
        count_(count),
        chains_(core::min(chains, ScheduleScratch::kChains)),
        groups_(real(core::ceil_div(route.tiling.groups.value(), route.group_clusters))),
        item_(groups_ * (route.costs.item + route.costs.split_item)) {
    float distinct_tiles = real(own.tiles);
    float tiles = real(own.tiles);
    HEEDFUL_ONE_COPY
    for (int32_t index = 0; index < count; ++index) {
      const Stacks stacks = prefixes[index].stacks;
      const float read = real(stacks.count) * real(prefixes[index].tiles);
      distinct_tiles += real(prefixes[index].tiles);
      tiles += read;
      shared_work_ += read * groups_ * stacks.busy_tile;
    }
    // Where memory is the bound, all chains wait alike for it, until the tiles that compute the least fill the time.
    const float memory = core::max(distinct_tiles * route.costs.dram_tile, tiles * route.costs.l2_tile);
    const float loading = (memory * real(chains_)) - (real(own.count) * item_);
    least_tile_ = core::min(loading / tiles, (loading - shared_work_) / real(own.tiles));
    // Own keys always come from DRAM, and so wait longer than the tiles of a prefix, which another stack may have read.
    constexpr float kOwnSlowdown = 1.2F;
    own_tile_ = kOwnSlowdown * core::max(groups_ * route.costs.busy_tile, least_tile_);
  }

  // The time that the prefixes would take one chain, were memory no bound.
  HEEDFUL_RULE float shared_work() const { return shared_work_; }

  // Chooses the prefixes' splits and writes their tasks, whose partials may take `limits.partial_tokens`. Returns the
  // line of the own keys.
  template <class Team>
  HEEDFUL_RULE Line run(Team& team, ScheduleScratch& scratch, Task* table, const SplitLimits& limits) const {
    team.each(1, [&](int32_t) { scratch.best = 0; });
    team.each(kCaps,
              [&](int32_t number) { team.raise(scratch.best, quickest_key(price(cap(number), limits), number)); });
    const float chosen = cap(scratch.best % kCaps);
    const auto tasks = static_cast<int32_t>(team.scan(
        count_,
        [&](int32_t index) {
          Prefix& prefix = prefixes_[index];
          prefix.splits = splits_of(prefix, chosen);
          return prefix.splits * prefix.stacks.count;
        },
        [&](int32_t index, int64_t before) { prefixes_[index].first_task = static_cast<int32_t>(before); }));

    const int64_t loads = team.scan(
        chains_, [&](int32_t chain) { return scratch.rooms[chain] = ticks(write_chain(table, chain, tasks)); },
        [](int32_t, int64_t) {});
    const auto level = static_cast<int32_t>(core::ceil_div<int64_t>(loads + ticks(own_work()), chains_));
    // A range costs its chain one more item. So chains with less room get none, if the others can make up for that.
    const int64_t ample = team.scan(
        chains_,
        [&](int32_t chain) {
          const int32_t room = scratch.rooms[chain] = level - scratch.rooms[chain];
          return room < ticks(item_) ? 0 : room + ticks(item_);
        },
        [](int32_t, int64_t) {});
    const int32_t least = ample >= ticks(own_work()) ? ticks(item_) : 1;
    const int64_t rooms = team.scan(
        chains_,
        [&](int32_t chain) {
          const int32_t room = scratch.rooms[chain];
          return scratch.rooms[chain] = room >= least ? room : 0;
        },
        [](int32_t, int64_t) {});
    return divide_line(team, scratch, tasks, rooms);
  }

 private:
  template <class Number>
  static HEEDFUL_RULE float real(Number number) {
    return static_cast<float>(number);
  }
  // Sums of integers do not depend on their order.
  static HEEDFUL_RULE int32_t ticks(float time) { return static_cast<int32_t>(core::min(16 * time, 0x1p29F)); }

  HEEDFUL_RULE float tile_time(const Stacks& stacks) const {
    return core::max(groups_ * stacks.busy_tile, least_tile_);
  }
  HEEDFUL_RULE float own_work() const { return (real(own_.tiles) * own_tile_) + (real(own_.count) * item_); }

  // A candidate is a cap on the time of a task's tiles. Caps fall in steps of 3%, from past the level. The first splits
  // nothing.
  HEEDFUL_RULE float cap(int32_t number) const {
    constexpr float kLog2Step = 0.045F;
    const float level = (shared_work_ + own_work()) / real(chains_);
    return number == 0 ? core::kInfinity : level * exp2f(1 - (kLog2Step * real(number)));
  }

  HEEDFUL_RULE int32_t splits_of(const Prefix& prefix, float cap) const {
    const float tiles = real(prefix.tiles);
    const float most = core::clamp(floorf(cap / tile_time(prefix.stacks)), 1.0F, tiles);
    return static_cast<int32_t>(ceilf(tiles / most));
  }

  HEEDFUL_RULE float price(float cap, const SplitLimits& limits) const {
    float tasks = 0;
    float tokens = 0;
    float work = 0;
    float longest = 0;
    bool splits_any = false;
    HEEDFUL_ONE_COPY
    for (int32_t index = 0; index < count_; ++index) {
      const Prefix& prefix = prefixes_[index];
      const Stacks stacks = prefix.stacks;
      const float splits = real(splits_of(prefix, cap));
      const float tiles = real(prefix.tiles);
      splits_any |= splits > 1;
      tasks += splits * real(stacks.count);
      tokens += splits * real(prefix.queries);
      work += real(stacks.count) * ((tiles * tile_time(stacks)) + (splits * item_));
      longest = core::max(longest, (ceilf(tiles / splits) * tile_time(stacks)) + item_);
    }
    if (splits_any && (tasks > real(limits.split_tasks) || tokens > real(limits.partial_tokens)))
      return core::kInfinity;
    const float chains = real(chains_);
    const float span = core::min(ceilf(tasks / chains) * longest, (work / chains) + longest);
    // The own keys go to the chains that have no shared task, or else every chain starts one more item for them.
    const float level = ((work + own_work()) / chains) + item_;
    const float apart = tasks < chains ? (own_work() / (chains - tasks)) + item_ : level;
    return core::max(span, core::min(level, apart)) + (tokens * route_.costs.partial_token);
  }

  // The table has a first task for each chain that is launched, though some of those may be left to the prompts.
  HEEDFUL_RULE int32_t place_of(int32_t number) const {
    return number < chains_ ? number : route_.chains + (number - chains_);
  }

  // Writes a chain's shared tasks, and returns their time. Neighbours read the same split of a prefix.
  HEEDFUL_RULE float write_chain(Task* table, int32_t chain, int32_t tasks) const {
    float time = 0;
    HEEDFUL_ONE_COPY
    for (int32_t number = chain; number < tasks; number += chains_) {
      const int32_t index =
          core::last_at_most(count_ - 1, number, [&](int32_t other) { return prefixes_[other].first_task; });
      const Prefix& prefix = prefixes_[index];
      const Stacks stacks = prefix.stacks;
      const int32_t split = (number - prefix.first_task) / stacks.count;
      const int32_t first = (number - prefix.first_task) % stacks.count * stacks.queries;
      Task task = shared_task(prefix.first_query + first, core::min(stacks.queries, prefix.queries - first),
                              prefix.keys, splits_through(prefixes_, prefix.parent) + split);
      task.take_equal_split(split, prefix.splits, route_.tiling.tile_keys);
      task.end_tile = core::min(task.end_tile, prefix.tiles);
      if (number + chains_ < tasks) task.next = place_of(number + chains_);
      table[place_of(number)] = task;
      time += (real(task.end_tile - task.first_tile) * tile_time(stacks)) + item_;
    }
    return time;
  }

  // Gives each chain with room a range in proportion. The low 16 bits of a value count ranges.
  template <class Team>
  HEEDFUL_RULE Line divide_line(Team& team, ScheduleScratch& scratch, int32_t tasks, int64_t rooms) const {
    const auto start_tiles = static_cast<int32_t>(ceilf((item_ / own_tile_) - 0.5F));
    const float tiles_per_tick = real(own_.tiles + (int64_t{own_.count} * start_tiles)) / real(rooms);
    const int64_t total = team.scan(
        chains_,
        [&](int32_t chain) {
          const auto tiles = static_cast<int64_t>(ceilf(real(scratch.rooms[chain]) * tiles_per_tick));
          return tiles == 0 ? 0 : (tiles << 16U) + 1;
        },
        [&](int32_t chain, int64_t before) {
          if (scratch.rooms[chain] != 0) scratch.ranges[before & 0xFFFF] = {before >> 16U, chain, chain < tasks};
        });
    return {own_.records, start_tiles, 0, scratch.ranges, static_cast<int32_t>(total & 0xFFFF)};
  }

  const ListRoute& route_;
  const Blocks& own_;
  Prefix* const prefixes_;
  const int32_t count_;
  const int32_t chains_;
  const float groups_;  // that a cluster takes in turn
  const float item_;
  float shared_work_ = 0;
  float least_tile_;
  float own_tile_;
};

}  // namespace heedful::plan
