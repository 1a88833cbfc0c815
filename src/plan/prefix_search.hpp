// Finds the tree of shared prefixes in a page table, a level at a time, with a thread for each sequence.
//
// In each round the sequences that have agreed so far are grouped by their next page. Each then seeks where it parts
// from its group's first, and the group's earliest parting ends a prefix.
//
// That search only probes the table: two rows that agree on a page are taken to agree on all before it, as in every
// prefix cache. A wrong guess costs only time, since each item checks its own pages (cuda/common/stacks.cuh).
#pragma once

#include <cstdint>

#include "core/sharing.hpp"
#include "plan/memory.hpp"
#include "plan/prefixes.hpp"

namespace heedful::plan {

struct SearchTotals {
  int32_t prefixes;
  int32_t queries;
  int32_t last_round;  // in which some group had several sequences
  int32_t saved_nanoseconds;
  unsigned long long saved_keys;  // NOLINT(google-runtime-int): this is the type that a GPU adds atomically
};

template <class Team>
class PrefixSearch {
 public:
  static constexpr int32_t kMaxRounds = 12;

  // `sharers` has room for the batch. `totals` is shared too, and starts at zero.
  HEEDFUL_RULE PrefixSearch(Team& team, const core::Problem& problem, const ListRoute& route,
                            const PlanMemory::Sharing& memory, PlannedSequence* sequences, Sharer* sharers,
                            SearchTotals& totals)
      : team_(team),
        problem_(problem),
        batching_(problem.batching),
        route_(route),
        memory_(memory),
        sequences_(sequences),
        sharers_(sharers),
        totals_(totals) {}

  // Fills `totals`, the prefixes and their stacked queries, and gives each sequence its longest prefix.
  HEEDFUL_RULE void run() {
    HEEDFUL_ONE_COPY
    for (int32_t round = 0; round < kMaxRounds; ++round) {
      team_.each(batching_.batch, [&](int32_t index) { start_round(index, round); });
      team_.each(batching_.batch, [&](int32_t index) { join_group(index); });
      team_.each(batching_.batch, [&](int32_t index) { find_parting(index, round); });
      if (totals_.last_round < round) break;
      take_prefixes();
      team_.each(batching_.batch, [&](int32_t index) { stack_queries(index); });
    }
    // Sharing lengthens a call's way by about an item's start, which the savings must repay.
    const bool pays = static_cast<float>(totals_.saved_nanoseconds) > 1000 * route_.costs.item;
    if (totals_.prefixes == 0 || pays) return;
    team_.each(batching_.batch, [&](int32_t index) { sequences_[index].prefix = kNone; });
    team_.each(1, [&](int32_t) { totals_ = {}; });
  }

 private:
  static constexpr int32_t kProbes = 3;  // Each step of a search waits for memory, so it tries several pages at once.

  HEEDFUL_RULE int32_t page_at(const Sharer& sharer, int32_t column) const {
    return batching_.page_table.at(sharer.table_row, column);
  }
  HEEDFUL_RULE int32_t& slot(uint32_t number) const { return sharers_[number / 2].slots[number % 2]; }

  HEEDFUL_RULE void start_round(int32_t index, int32_t round) {
    Sharer& sharer = sharers_[index];
    if (round == 0) {
      if (index == 0) totals_.last_round = kNone;
      const PlannedSequence& sequence = sequences_[index];
      const bool is_one_block = sequence.len_q <= core::min(route_.max_len_q, route_.tiling.block_queries);
      sharer.end = is_one_block ? core::shareable_keys(problem_.rules, sequence.len_q, sequence.len_k) : 0;
      sharer.table_row = batching_.cache_rows ? batching_.cache_rows[index] : index;
      sharer.agreed = 0;
      sharer.branch = kNone;
    }
    if (sharer.is_active()) sharer.page = page_at(sharer, core::page_column(batching_, sharer.agreed));
    sharer.group = kNone;
    sharer.totals = {.first = index, .end = sharer.end, .members = 0, .queries = 0, .prefix = kNone};
    sharer.slots[0] = sharer.slots[1] = kNone;
  }

  // Any member may come to hold a group's totals, so nothing that lasts depends on which.
  HEEDFUL_RULE void join_group(int32_t index) {
    Sharer& sharer = sharers_[index];
    if (!sharer.is_active()) return;
    const uint32_t slots = 2 * static_cast<uint32_t>(batching_.batch);
    const uint64_t key = (uint64_t{static_cast<uint32_t>(sharer.branch)} << 32U) | static_cast<uint32_t>(sharer.page);
    HEEDFUL_ONE_COPY
    for (auto number = static_cast<uint32_t>((((key * core::kGoldenRatio) >> 32U) * slots) >> 32U);;) {
      const int32_t holder = team_.claim(slot(number), index);
      sharer.group = holder == kNone ? index : holder;
      if (sharers_[sharer.group].page == sharer.page && sharers_[sharer.group].branch == sharer.branch) break;
      number = number + 1 == slots ? 0 : number + 1;
    }
    Sharer::Totals& group = sharers_[sharer.group].totals;
    team_.lower(group.first, index);
    team_.lower(group.end, sharer.end);
    team_.add(group.members, 1);
    team_.add(group.queries, sequences_[index].len_q);
  }

  HEEDFUL_RULE void find_parting(int32_t index, int32_t round) {
    const Sharer& sharer = sharers_[index];
    if (sharer.group == kNone) return;
    Sharer::Totals& group = sharers_[sharer.group].totals;
    if (group.first == index) return;
    team_.raise(totals_.last_round, round);
    const Sharer& first = sharers_[group.first];
    const int32_t end = core::min(sharer.end, first.end);
    // The rows agree at column `low`, and from `high` on they differ or have ended.
    int32_t low = core::page_column(batching_, sharer.agreed);
    int32_t high = core::page_column(batching_, end - 1) + 1;
    HEEDFUL_ONE_COPY
    while (high - low > 1) {
      const int32_t step = core::ceil_div(high - low, kProbes + 1);
      int32_t agreeing = 0;
      for (int32_t probe = 1; probe <= kProbes; ++probe) {
        const int32_t column = low + core::min(probe * step, high - 1 - low);
        agreeing += page_at(sharer, column) == page_at(first, column) ? 1 : 0;
      }
      low += core::min(agreeing * step, high - 1 - low);
      high = low + core::min(step, high - low);
    }
    team_.lower(group.end, static_cast<int32_t>(core::min<int64_t>(int64_t{high} * batching_.page_size, end)));
  }

  // The keys that a group would share, given its first sequence.
  HEEDFUL_RULE core::KeyRange keys_of(int32_t index, const Sharer::Totals& group) const {
    const PlannedSequence& first = sequences_[index];
    return {first.prefix == kNone ? 0 : first.shared_keys, group.end - (group.end % route_.tiling.tile_keys)};
  }

  // The GPU's time that sharing would save, if `index` is the first sequence of a group; otherwise 0.
  HEEDFUL_RULE float saving_of(int32_t index) const {
    if (sharers_[index].group == kNone) return 0;
    const Sharer::Totals& group = sharers_[sharers_[index].group].totals;
    if (group.first != index || group.members == 1) return 0;
    const Costs& costs = route_.costs;
    const Stacks stacks = Stacks::of(route_, group.queries);
    const auto real = [](int32_t number) { return static_cast<float>(number); };
    const float per_cluster = real(route_.tiling.groups.value()) / real(route_.clusters);
    const float tiles = real(keys_of(index, group).size() / route_.tiling.tile_keys);
    const float apart = real(group.members) * core::max(costs.dram_tile, costs.busy_tile * per_cluster);
    const float together =
        core::max(costs.dram_tile, real(stacks.count) * core::max(costs.l2_tile, stacks.busy_tile * per_cluster));
    // A sequence's first prefix makes its own keys leave a partial too.
    const float partials = real(group.queries) * (sequences_[index].prefix == kNone ? 2.0F : 1.0F);
    return (tiles * (apart - together)) - (real(stacks.count) * costs.item * per_cluster) -
           (partials * costs.partial_token);
  }

  // A prefix that does not pay is left to its branches, whose prefixes then start where it would have.
  HEEDFUL_RULE void take_prefixes() {
    // One such saving repays sharing, and larger ones could overflow the total.
    const float ample = 2 * route_.costs.item;
    const SearchTotals earlier = totals_;
    // The low half of a value counts prefixes, and the high half their queries.
    team_.scan(
        batching_.batch,
        [&](int32_t index) {
          Sharer& sharer = sharers_[index];
          sharer.saving = saving_of(index);
          return sharer.saving > 0 ? 1 + (int64_t{sharers_[sharer.group].totals.queries} << 32U) : 0;
        },
        [&](int32_t index, int64_t before) {
          const Sharer& sharer = sharers_[index];
          if (sharer.saving <= 0) return;
          Sharer::Totals& group = sharers_[sharer.group].totals;
          const int64_t first_query = earlier.queries + (before >> 32U);
          const int32_t number = earlier.prefixes + static_cast<int32_t>(before);
          // Rows that part and agree again can show more prefixes than a tree has.
          if (first_query + group.queries > memory_.max_queries || number >= batching_.batch) return;
          const core::KeyRange keys = keys_of(index, group);
          group.prefix = number;
          memory_.prefixes[group.prefix] = {keys,
                                            sequences_[index].prefix,
                                            static_cast<int32_t>(first_query),
                                            group.queries,
                                            keys.size() / route_.tiling.tile_keys,
                                            Stacks::of(route_, group.queries),
                                            1,
                                            0};
          team_.add(totals_.prefixes, 1);
          team_.add(totals_.queries, group.queries);
          team_.add(totals_.saved_nanoseconds, static_cast<int32_t>(1000 * core::min(sharer.saving, ample)));
          team_.add(totals_.saved_keys, decltype(totals_.saved_keys){1} * keys.size() * (group.members - 1));
        });
  }

  // Queries are stacked in the batch's order, so that the same table always gives the same bits.
  HEEDFUL_RULE void stack_queries(int32_t index) {
    Sharer& sharer = sharers_[index];
    if (sharer.group == kNone) return;
    const Sharer::Totals& group = sharers_[sharer.group].totals;
    sharer.agreed = group.members == 1 ? sharer.end : group.end;
    sharer.branch = group.first;
    if (group.prefix == kNone) return;
    PlannedSequence& sequence = sequences_[index];
    int32_t place = 0;
    for (int32_t other = group.first; other < index; ++other) {
      place += sharers_[other].group == sharer.group ? sequences_[other].len_q : 0;
    }
    const Prefix& prefix = memory_.prefixes[group.prefix];
    StackedQuery* const stacked = memory_.queries + prefix.first_query + place;
    HEEDFUL_ONE_COPY
    for (int32_t query = 0; query < sequence.len_q; ++query) {
      stacked[query] = {index, sequence.rows.start + query, sequence.len_q, 0, query, sequence.len_k};
    }
    sequence.prefix = group.prefix;
    sequence.shared_keys = prefix.keys.end;
  }

  Team& team_;
  const core::Problem& problem_;
  const core::Batching& batching_;
  const ListRoute& route_;
  const PlanMemory::Sharing& memory_;
  PlannedSequence* const sequences_;
  Sharer* const sharers_;
  SearchTotals& totals_;
};

}  // namespace heedful::plan
