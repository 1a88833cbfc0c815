// The planner: from a batch's lengths to the tasks of its kernels, and the slices of the combine kernel.
//
// One CTA runs it on a GPU, and one thread in the unit tests. Each phase is for a whole `Team`, and ends with a
// barrier:
//
//   each(count, work)             calls work(index) for each index
//   scan(count, value_of, store)  calls store(index, the sum of the values before it), and returns the total
//   pass_halfway()                is called once, between two phases
//
// Inside a phase these are atomic, and the first two return the old value:
//
//   add(total, term), claim(slot, value) if the slot is kNone, raise(maximum, value), lower(minimum, value)
//
// Their order decides only where things lie in memory, so the same index data always gives the same output.
#pragma once

#include <cstdint>

#include "core/lookups.hpp"
#include "plan/fixed_splits.hpp"
#include "plan/prefix_schedule.hpp"
#include "plan/prefix_search.hpp"
#include "plan/segments.hpp"
#include "plan/split_choice.hpp"
#include "plan/visits.hpp"

namespace heedful::plan {

struct PlanRequest {
  ListRoute lists[2];  // NOLINT(modernize-avoid-c-arrays): the device indexes it
  PlanMemory memory;
  int32_t sms;
  bool overlaps;  // the two kernels can run side by side
  int32_t split_tasks;
  int32_t partial_tokens;
  int32_t empty_slice_tokens;
  float l2_tiles;  // the prompts' tiles of one KV head that half of L2 holds
  bool seeks_prefixes;
  int32_t sharing_tokens;
  int64_t* shared_keys;              // where a caller's plan tells how many keys sharing saves; may be null
  Visits visits{};                   // only in a call's own plan, since the layers of a caller's may differ in them
  const int32_t* is_void = nullptr;  // if not null, where an earlier kernel says whether another does the call's work

  static PlanRequest of(const core::Problem& problem, const Machine& machine, const Route& route,
                        const PlanMemory& memory, int64_t* shared_keys = nullptr) {
    const core::Shape& shape = problem.shape;
    const int32_t tile_bytes = core::max(route[kPrompts].tiling.tile_keys, 1) * (shape.dim + shape.dim_v) *
                               core::element_bytes(problem.v.dtype);
    return {{route[kSteps], route[kPrompts]},
            memory,
            machine.sms,
            machine.has_pdl && problem.scheduling.planner_chooses_splits(),
            max_split_tasks(machine.sms),
            partial_budget_tokens(problem, machine.sms),
            plan::empty_slice_tokens(shape),
            machine.l2_capacity / 2 / static_cast<float>(tile_bytes),
            memory.sharing.queries != nullptr && route[kSteps].stack_queries != 0 && problem.batching.page_table &&
                can_stack(problem),
            sharing_budget_tokens(problem, machine.sms),
            shared_keys};
  }
};

// The team's shared memory. A batch that is too large for it uses the plan's memory.
// NOLINTBEGIN(modernize-avoid-c-arrays)
struct PlannerScratch {
  static constexpr int32_t kEntries = 512;
  static constexpr int32_t kBuckets = 128;

  PlannedSequence sequences[kEntries];
  int32_t first_blocks[2][kEntries];
  union {
    Sharer sharers[kEntries];
    BlockRecord records[2 * kEntries];
  };
  union {
    ScheduleScratch schedule;
    CapTally tallies[kCaps];
  };
  SearchTotals shared;
  int32_t buckets[kBuckets];
  Blocks blocks[2];
  int32_t best_cap;
  int32_t slices;
  int32_t partial_tokens;
  int32_t longest_task;
};
// NOLINTEND(modernize-avoid-c-arrays)

// Without kShares it has no code for shared prefixes, which the request must then not seek.
template <class Team, bool kShares = true>
class Planner {
 public:
  HEEDFUL_RULE Planner(Team& team, const core::Problem& problem, const PlanRequest& request, PlannerScratch& scratch)
      : team_(team),
        problem_(problem),
        request_(request),
        scratch_(scratch),
        is_small_(problem.batching.batch < PlannerScratch::kEntries),
        sequences_(is_small_ ? scratch.sequences : request.memory.sequences) {}

  HEEDFUL_RULE void run(bool bad_offsets) {
    team_.each(core::max(request_.lists[kSteps].chains, 1), [&](int32_t chain) {
      if (request_.lists[kSteps]) request_.memory.lists[kSteps].tasks[chain].sequence = kNone;
      if (Task* const shared = request_.memory.sharing.tasks; shared != nullptr) {
        shared[chain].sequence = shared[request_.lists[kSteps].chains + chain].sequence = kNone;
      }
      if (chain != 0) return;
      scratch_.blocks[kSteps] = scratch_.blocks[kPrompts] = {};
      scratch_.slices = scratch_.partial_tokens = 0;
      scratch_.shared = {};
      request_.memory.header->queue = {};
    });
    team_.each(problem_.batching.batch + int64_t{1}, [&](int32_t index) {
      const PlannedSequence sequence = plan_sequence(problem_.batching, index, bad_offsets);
      request_.memory.sequences[index] = sequences_[index] = sequence;
      if (request_.lists[kSteps] || request_.lists[kPrompts]) list_empty_rows(sequence);
    });
    if (kShares && request_.seeks_prefixes) {
      const PlanMemory::Sharing& sharing = request_.memory.sharing;
      PrefixSearch(team_, problem_, request_.lists[kSteps], sharing, sequences_,
                   is_small_ ? scratch_.sharers : sharing.sharers, scratch_.shared)
          .run();
    }
    const bool has_work = request_.is_void == nullptr || *request_.is_void == 0;
    HEEDFUL_ONE_COPY
    for (int list = kSteps; list <= kPrompts; ++list) {
      if (request_.lists[list] && has_work) measure_blocks(list);
    }
    team_.pass_halfway();
    const int32_t step_sms = sms_for_steps();
    HEEDFUL_ONE_COPY
    for (int list = kSteps; list <= kPrompts; ++list) {
      if (scratch_.blocks[list].count != 0) list_tasks(list, step_sms);
    }
    team_.each(1, [&](int32_t) {
      request_.memory.header->slices = scratch_.slices;
      request_.memory.header->has_sharers = shares(kSteps) ? 1 : 0;
      if (request_.shared_keys != nullptr) *request_.shared_keys = static_cast<int64_t>(scratch_.shared.saved_keys);
    });
  }

 private:
  HEEDFUL_RULE void list_empty_rows(const PlannedSequence& sequence) {
    const int32_t each = request_.empty_slice_tokens;
    if (sequence.rows.count == sequence.len_q) return;
    const int32_t count = core::ceil_div(sequence.rows.count - sequence.len_q, each);
    CombineSlice* const slices = request_.memory.slices + team_.add(scratch_.slices, count);
    for (int32_t index = 0; index < count; ++index) {
      const int32_t first = sequence.len_q + (index * each);
      slices[index] = {
          sequence.index, sequence.rows.start + first, core::min(each, sequence.rows.count - first), 0, 0, 0, 1};
    }
  }

  HEEDFUL_RULE Task whole_task_of(int list, int32_t block, int32_t index) const {
    const PlannedSequence& sequence = sequences_[index];
    Task task = whole_task(problem_.rules, request_.lists[list].tiling, index, sequence.rows.start, sequence.len_q,
                           sequence.len_k, block - scratch_.blocks[list].first_blocks[index]);
    if (sequence.prefix != kNone) task.keys.reachable.window.begin = task.keys.common.begin = sequence.shared_keys;
    return task;
  }

  HEEDFUL_RULE bool shares(int list) const { return kShares && list == kSteps && scratch_.shared.prefixes != 0; }

  HEEDFUL_RULE PrefixSchedule prefix_schedule(int32_t chains) const {
    return {request_.lists[kSteps], scratch_.blocks[kSteps], request_.memory.sharing.prefixes, scratch_.shared.prefixes,
            chains};
  }

  // The splits that a sequence's prefixes leave. They come before its own.
  HEEDFUL_RULE int32_t shared_splits_of(const BlockRecord& record) const {
    return kShares ? splits_through(request_.memory.sharing.prefixes, sequences_[record.sequence].prefix) : 0;
  }

  HEEDFUL_RULE int32_t queries_of(int list, int32_t block) const {
    const Blocks& blocks = scratch_.blocks[list];
    const int32_t index = blocks.records[block].sequence;
    const int32_t each = request_.lists[list].tiling.block_queries;
    return core::min(each, sequences_[index].len_q - ((block - blocks.first_blocks[index]) * each));
  }

  HEEDFUL_RULE void measure_blocks(int list) {
    const ListRoute& route = request_.lists[list];
    const PlanMemory::List& memory = request_.memory.lists[list];
    const int32_t batch = problem_.batching.batch;
    Blocks& blocks = scratch_.blocks[list];
    int32_t* const first_blocks = is_small_ ? scratch_.first_blocks[list] : memory.first_blocks;
    const auto count = static_cast<int32_t>(team_.scan(
        batch,
        [&](int32_t index) {
          if (index == 0) blocks.first_blocks = first_blocks;
          const int32_t len_q = sequences_[index].len_q;
          return len_q >= route.min_len_q && len_q <= route.max_len_q ? route.tiling.blocks(len_q) : 0;
        },
        [&](int32_t index, int64_t before) { first_blocks[index] = static_cast<int32_t>(before); }));

    const int32_t taken = list == kPrompts ? core::min(scratch_.blocks[kSteps].count, 2 * PlannerScratch::kEntries) : 0;
    BlockRecord* const records =
        count <= (2 * PlannerScratch::kEntries) - taken ? scratch_.records + taken : memory.blocks;
    const int64_t tiles = team_.scan(
        count,
        [&](int32_t block) {
          const int32_t index =
              core::last_at_most(batch - 1, block, [&](int32_t other) { return first_blocks[other]; });
          const Task task = whole_task_of(list, block, index);
          const int32_t all_tiles = task.tiles(route.tiling.tile_keys);
          const int32_t own_tiles =
              request_.visits
                  ? request_.visits.tiles_of(task, route.tiling, sequences_[index].rows, problem_.shape.heads)
                  : all_tiles;
          const int32_t queries = task.queries(route.tiling);
          records[block].sequence = index;
          records[block].tiles = own_tiles;
          team_.raise(blocks.longest, own_tiles);
          team_.add(blocks.tokens, static_cast<uint32_t>(queries));
          // A queue runs a sequence's blocks together, and they share K and V in L2. So only the last one's tiles count
          // as DRAM reads.
          if (route.dispatch == Dispatch::kChains || task.first_query + queries == task.len_q) {
            team_.add(blocks.distinct_tiles,
                      static_cast<uint32_t>(route.dispatch == Dispatch::kChains ? own_tiles : all_tiles));
          }
          return own_tiles;
        },
        [&](int32_t block, int64_t before) { records[block].position = before; });
    team_.each(1, [&](int32_t) {
      blocks.records = records;
      blocks.count = count;
      blocks.tiles = tiles;
    });
  }

  // Steps are memory-bound and prompts compute-bound, so they finish sooner side by side. Returns the steps' SMs, or 0
  // if each kernel has the whole GPU.
  HEEDFUL_RULE int32_t sms_for_steps() const {
    constexpr float kMargin = 1.1F;  // Chains cannot pass work on, so they should end first.
    // Busy tensor cores lower every SM's clock, and with it the rate at which one can read.
    constexpr float kSlowdown = 0.5F;
    constexpr float kSplitLoss = 1.3F;  // Prompts that splits must level take so much longer.
    if (!request_.overlaps || scratch_.blocks[kSteps].count == 0 || scratch_.blocks[kPrompts].count == 0) return 0;
    const auto sm_time = [&](int list) {
      const ListRoute& route = request_.lists[list];
      float work = work_of(route.costs, SplitChoice::whole_load(route, scratch_.blocks[list]));
      if (shares(list)) work += prefix_schedule(route.chains).shared_work() * static_cast<float>(route.group_clusters);
      return work * static_cast<float>(route.cluster) / static_cast<float>(route.ctas_per_sm);
    };
    const ListRoute& steps = request_.lists[kSteps];
    const float prompt_time = sm_time(kPrompts);
    const float alone = sm_time(kSteps);
    const float step_time = alone * (kMargin + (kSlowdown * prompt_time / (prompt_time + alone)));
    const float even_time = (step_time + prompt_time) / static_cast<float>(request_.sms);
    const float chain_sms = static_cast<float>(steps.group_clusters) / static_cast<float>(steps.ctas_per_sm);
    const auto sms_of = [&](float chains) {
      const int32_t own = core::clamp(static_cast<int32_t>(chains), 1, steps.chains);
      return core::ceil_div(own * steps.group_clusters, steps.ctas_per_sm);
    };
    const int32_t sms = sms_of(ceilf(step_time / even_time / chain_sms));
    const ListRoute& prompts = request_.lists[kPrompts];
    if (sms + prompts.cluster > request_.sms) return 0;

    // Where the prompts are a few waves of like items, the steps may give up enough SMs to save them the last.
    const Blocks& blocks = scratch_.blocks[kPrompts];
    const float items = static_cast<float>(blocks.count) * static_cast<float>(prompts.tiling.groups.value());
    const float cluster_sms = static_cast<float>(prompts.cluster) / static_cast<float>(prompts.ctas_per_sm);
    const float waves = ceilf(items / floorf(static_cast<float>(request_.sms - sms) / cluster_sms));
    if (waves < 2) return sms;
    const float shortest =
        (2 * static_cast<float>(blocks.tiles) / static_cast<float>(blocks.count)) - static_cast<float>(blocks.longest);
    const float late =
        core::min(waves * ((shortest * prompts.costs.busy_tile) + prompts.costs.item), kSplitLoss * even_time);
    const float chains =
        floorf((static_cast<float>(request_.sms) - (ceilf(items / (waves - 1)) * cluster_sms)) / chain_sms);
    return chains >= 1 && step_time / (chains * chain_sms) < late ? sms_of(chains) : sms;
  }

  HEEDFUL_RULE SplitLimits limits_of(const ListRoute& route, int32_t step_sms) const {
    SplitLimits limits{
        route.clusters, route.chains, request_.split_tasks,
        request_.partial_tokens + (shares(kSteps) ? request_.sharing_tokens : 0) - scratch_.partial_tokens,
        // A tail puts all heads in one section, and blocks that visit different tiles would then share none in L2.
        !request_.visits};
    if (step_sms == 0) return limits;
    if (route.dispatch == Dispatch::kQueue) {
      limits.clusters = core::min(route.clusters, (request_.sms - step_sms) * route.ctas_per_sm / route.cluster);
    } else {
      limits.chains = core::min(route.chains, step_sms * route.ctas_per_sm / route.group_clusters);
      limits.clusters = limits.chains * route.group_clusters;
    }
    return limits;
  }

  HEEDFUL_RULE void list_tasks(int list, int32_t step_sms) {
    const ListRoute& route = request_.lists[list];
    const Blocks& blocks = scratch_.blocks[list];
    BlockRecord* const records = blocks.records;
    const SplitLimits limits = limits_of(route, step_sms);
    team_.each(1, [&](int32_t) { scratch_.longest_task = 0; });  // every thread has now read the limits

    const SplitChoice choice(route, blocks, limits);
    const bool is_free = problem_.scheduling.planner_chooses_splits();
    Cap cap{blocks.longest};
    Line line{records, 0, 0};
    if (shares(list)) {
      cap = {kStreamK};
      line = list_shared_tasks(limits);
    } else if (is_free && route.splits > 1) {
      cap = choice.choose(team_, scratch_.best_cap, scratch_.tallies,
                          [&](int32_t block) { return queries_of(list, block); });
      if (cap.is_stream_k()) line = {records, choice.start_tiles(), choice.range_tiles()};
    }

    const auto tasks = static_cast<int32_t>(team_.scan(
        blocks.count,
        [&](int32_t block) {
          BlockRecord& record = records[block];
          const PlannedSequence& sequence = sequences_[record.sequence];
          if (cap.is_stream_k()) {
            record.splits = line.range_of(block, record.tiles - 1) - line.range_of(block, 0) + 1;
          } else {
            record.splits = is_free ? cap.splits_of(record)
                                    : fixed_splits(problem_, record.sequence, sequence.len_q, sequence.len_k,
                                                   route.tiling.tile_keys);
            team_.raise(scratch_.longest_task, core::ceil_div(record.tiles, record.splits));
          }
          if (const int32_t shared = shared_splits_of(record); shared + record.splits > 1) {
            const int32_t queries = queries_of(list, block);
            record.first_slice = team_.add(scratch_.slices, shared != 0 ? 1 : record.splits);
            record.first_token = team_.add(scratch_.partial_tokens, (shared + record.splits) * queries);
          }
          return record.splits;
        },
        [&](int32_t block, int64_t before) { records[block].first_task = static_cast<int32_t>(before); }));

    const bool is_sorted = !cap.is_stream_k() && int64_t{tasks} * route.tiling.groups.value() > limits.clusters;
    if (is_sorted) sort_longest_first(route, blocks, limits.clusters);
    team_.each(tasks, [&](int32_t number) {
      const int32_t block =
          core::last_at_most(blocks.count - 1, number, [&](int32_t other) { return records[other].first_task; });
      const BlockRecord& record = records[block];
      const int32_t own = number - record.first_task;
      Task task = whole_task_of(list, block, record.sequence);
      const int32_t place = is_sorted ? static_cast<int32_t>(record.position) + own : number;
      Task* target = request_.memory.lists[list].tasks + place;
      if (cap.is_stream_k()) {
        target = line.link(task, request_.memory, route.chains, blocks.count, block, own);
        task.spread_from(record.tiles, route.tiling.tile_keys);
      } else {
        task.take_equal_split(own, record.splits, route.tiling.tile_keys);
        if (route.dispatch == Dispatch::kChains && place + route.chains < tasks) task.next = place + route.chains;
      }
      if (const int32_t shared = shared_splits_of(record); shared + record.splits > 1) {
        const int32_t queries = task.queries(route.tiling);
        const int32_t slices = shared != 0 ? 1 : record.splits;
        task.partial_token = record.first_token + ((shared + own) * queries);
        if (own < slices) {
          request_.memory.slices[record.first_slice + own] = {task.sequence,
                                                              task.first_row + task.first_query,
                                                              queries,
                                                              record.first_token,
                                                              shared + record.splits,
                                                              own,
                                                              slices};
        }
      }
      *target = task;
    });
    if (shares(list)) place_stacked_partials();
    if (route.dispatch == Dispatch::kQueue) {
      team_.each(1, [&](int32_t) {
        request_.memory.header->queue = queue_of(route, blocks, tasks, limits.clusters, cap.tail_end != 0);
      });
    }
  }

  // Writes the shared tasks, and returns the line of the sequences' own keys.
  HEEDFUL_RULE Line list_shared_tasks(SplitLimits limits) {
    // Stream-K leaves at most two partials for each chain, and a sharer's own keys always leave one.
    const int32_t block_queries = request_.lists[kSteps].tiling.block_queries;
    limits.partial_tokens -= (2 * limits.chains * block_queries) +
                             core::min(scratch_.shared.queries, static_cast<int32_t>(scratch_.blocks[kSteps].tokens));
    Task* const table = request_.memory.sharing.tasks + request_.lists[kSteps].chains;
    return prefix_schedule(limits.chains).run(team_, scratch_.schedule, table, limits);
  }

  HEEDFUL_RULE void place_stacked_partials() {
    const Blocks& blocks = scratch_.blocks[kSteps];
    team_.each(scratch_.shared.queries, [&](int32_t index) {
      StackedQuery& stacked = request_.memory.sharing.queries[index];
      stacked.partial_token = blocks.records[blocks.first_blocks[stacked.sequence]].first_token + stacked.query;
    });
  }

  // A counting sort, with four buckets to each doubling. Tasks that are too short to matter at the end share a bucket,
  // which keeps a sequence's blocks together.
  HEEDFUL_RULE void sort_longest_first(const ListRoute& route, const Blocks& blocks, int32_t clusters) {
    constexpr float kShortShare = 1.0F / 32;
    const float least = core::max(kShortShare * static_cast<float>(blocks.tiles) *
                                      static_cast<float>(route.tiling.groups.value()) / static_cast<float>(clusters),
                                  1.0F);
    const auto bucket_of = [&](const BlockRecord& record) -> int32_t& {
      const float tiles = core::max(static_cast<float>(record.tiles) / static_cast<float>(record.splits), least);
      const int32_t quarter_doublings = (__builtin_bit_cast(int32_t, tiles) - __builtin_bit_cast(int32_t, 1.0F)) >> 21;
      return scratch_.buckets[core::max(PlannerScratch::kBuckets - 1 - quarter_doublings, 0)];
    };
    team_.each(PlannerScratch::kBuckets, [&](int32_t bucket) { scratch_.buckets[bucket] = 0; });
    team_.each(blocks.count,
               [&](int32_t block) { team_.add(bucket_of(blocks.records[block]), blocks.records[block].splits); });
    team_.scan(
        PlannerScratch::kBuckets, [&](int32_t bucket) { return scratch_.buckets[bucket]; },
        [&](int32_t bucket, int64_t before) { scratch_.buckets[bucket] = static_cast<int32_t>(before); });
    team_.each(blocks.count, [&](int32_t index) {
      BlockRecord& record = blocks.records[blocks.count - 1 - index];
      record.position = team_.add(bucket_of(record), record.splits);
    });
  }

  // A section takes the KV heads that fit L2. It takes more if each cluster would get less than twice the longest task,
  // so that the clusters end together. A tail must come last, and so needs a single section.
  HEEDFUL_RULE Queue queue_of(const ListRoute& route, const Blocks& blocks, int32_t tasks, int32_t clusters,
                              bool has_tail) const {
    const int32_t per_kv_head = route.tiling.groups_per_kv_head.value();
    const float in_l2 = floorf(request_.l2_tiles / static_cast<float>(core::max(blocks.distinct_tiles, 1U)));
    const float level = ceilf(2 * static_cast<float>(scratch_.longest_task) * static_cast<float>(clusters) /
                              (static_cast<float>(blocks.tiles) * static_cast<float>(per_kv_head)));
    const auto all = static_cast<float>(problem_.shape.kv_heads);
    // Blocks that visit different tiles need L2 more, so they give it up only for a task that could hold up the end.
    const bool levels = !request_.visits || 4 * level > all;
    const auto kv_heads = static_cast<int32_t>(has_tail ? all : core::min(core::max(in_l2, levels ? level : 1), all));
    Load load = SplitChoice::whole_load(route, blocks);
    load.tasks = static_cast<float>(tasks);
    const bool deals = pays_to_deal(route.costs, load, static_cast<float>(scratch_.longest_task), clusters) &&
                       has_one_segment(scratch_.longest_task, route.tiling.tile_keys);
    return {ItemOrder(route.tiling.groups.value(), tasks, kv_heads * per_kv_head), clusters,
            deals ? Delivery::kDealtAhead : Delivery::kDrawn};
  }

  Team& team_;
  const core::Problem& problem_;
  const PlanRequest& request_;
  PlannerScratch& scratch_;
  const bool is_small_;
  PlannedSequence* const sequences_;
};

}  // namespace heedful::plan
