// The GPU planner and its cost model, run on the host for an H100 and for smaller cards.
#include "plan/planner.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <vector>

#include "plan/listed_keys.hpp"
#include "planner_harness.hpp"

namespace heedful::plan {
namespace {

using Lengths = std::vector<std::pair<int32_t, int32_t>>;

// A causal step on a cache, whose key lengths the host does not know.
class Step {
 public:
  Step(const Lengths& lengths, int32_t heads, int32_t kv_heads, const Machine& machine = kH100,
       const core::Scheduling& scheduling = {}, std::span<const KernelShape> kernels = kKernels,
       const core::Sparsity* sparsity = nullptr)
      : lengths_(lengths), machine_(machine) {
    core::Batching& batching = problem_.batching;
    for (const auto& [len_q, len_k] : lengths) {
      offsets_.push_back(offsets_.back() + len_q);
      keys_.push_back(len_k);
      batching.max_len_q = std::max(batching.max_len_q, len_q);
    }
    batching.batch = batching.k_rows = static_cast<int32_t>(lengths.size());
    batching.k_slots = batching.max_len_k = 1 << 17;
    batching.seqlens_k = {keys_.data(), 1};
    batching.q_tokens = batching.max_len_q;
    if (offsets_.back() != batching.batch * batching.max_len_q) {
      batching.cu_seqlens_q = {offsets_.data(), 1};
      batching.q_tokens = offsets_.back();
    }
    problem_.shape = {heads, kv_heads, 128, 128};
    problem_.v.dtype = core::DType::kBFloat16;
    problem_.rules.right = 0;
    problem_.scheduling = scheduling;
    problem_.sparsity = sparsity;
    route_ = choose_route(problem_, machine, kernels);
    memory_ = run_planner(problem_, machine, route_, bytes_);
  }

  const Route& route() const { return route_; }
  const core::Problem& problem() const { return problem_; }
  const Queue& queue() const { return memory_.header->queue; }

  std::vector<Task> chain(int32_t index) const {
    std::vector<Task> tasks;
    const Task* const table = memory_.lists[kSteps].tasks;
    for (; index != kNone && table[index].sequence != kNone; index = table[index].next) tasks.push_back(table[index]);
    return tasks;
  }

  std::vector<Task> tasks(int list) const {
    const ListRoute& route = route_.at(list);
    if (!route) return {};
    const Task* const table = memory_.lists[list].tasks;  // NOLINT(*-constant-array-index)
    if (list == kPrompts) return {table, table + (memory_.header->queue.order.items() / route.tiling.groups.value())};
    std::vector<Task> all;
    for (int32_t index = 0; index < route.chains; ++index) std::ranges::copy(chain(index), std::back_inserter(all));
    return all;
  }

  int32_t tiles_of(int list, const Task& task) const {
    return std::min(task.end_tile, task.tiles(route_.at(list).tiling.tile_keys)) - task.first_tile;
  }

  // Every query must meet each of its tiles once, and every split must have a partial of its own and a slice.
  void expect_a_cover() const {
    std::vector<int32_t> queries(lengths_.size());
    std::vector<int32_t> token_owners(partial_tokens());
    int32_t splits = 0;
    for (const int list : {kSteps, kPrompts}) {
      std::map<std::pair<int32_t, int32_t>, std::map<int32_t, Task>> blocks;
      for (const Task& task : tasks(list)) {
        ASSERT_TRUE((blocks[{task.sequence, task.first_query}].emplace(task.partial_token, task).second));
      }
      for (const auto& [place, pieces] : blocks) {
        const int32_t count = pieces.begin()->second.queries(route_.at(list).tiling);
        queries.at(place.first) += count;
        int32_t next_tile = 0;
        for (const auto& [partial_token, task] : pieces) {
          EXPECT_EQ(task.first_tile, next_tile);
          EXPECT_GE(tiles_of(list, task), problem_.scheduling.planner_chooses_splits() ? 1 : 0);
          next_tile = task.end_tile;
          ASSERT_EQ(partial_token == kNone, pieces.size() == 1);
          if (pieces.size() == 1) continue;
          ++splits;
          for (int32_t query = 0; query < count; ++query) EXPECT_EQ(token_owners.at(partial_token + query)++, 0);
        }
        EXPECT_EQ(next_tile, core::kMaxTokens);
      }
    }
    for (size_t index = 0; index < lengths_.size(); ++index) EXPECT_EQ(queries[index], lengths_[index].first);
    EXPECT_EQ(memory_.header->slices, splits);
  }

 private:
  size_t partial_tokens() const {
    Allocator allocator(nullptr);
    const Partials partials = take_partials(allocator, problem_, machine_.sms);
    return (allocator.bytes() - Allocator::kLineBytes) / partials.token_bytes();
  }

  Lengths lengths_;
  Machine machine_;
  std::vector<int32_t> offsets_{0};
  std::vector<int32_t> keys_;
  core::Problem problem_;
  Route route_{};
  std::vector<std::byte> bytes_;
  PlanMemory memory_{};
};

TEST(Divisor, IsExact) {
  for (const int32_t value : {1, 2, 3, 7, 12, 641, 65536, 65537, core::kMaxTokens}) {
    for (const int32_t number : {0, 1, value - 1, value, 1'000'003, core::kMaxTokens - 1, core::kMaxTokens}) {
      EXPECT_EQ(Divisor(value).quotient(number), number / value);
      EXPECT_EQ(Divisor(value).remainder(number), number % value);
    }
  }
}

TEST(ItemOrder, HasEachItemOnceWithItsGroupsTasksInOrder) {
  for (const int32_t section : {1, 2, 3, 7, 100}) {
    const ItemOrder order(7, 5, section);
    std::vector<int32_t> next_task(7);
    for (int32_t index = 0; index < order.items(); ++index) {
      EXPECT_EQ(order.place(index).task, next_task.at(order.place(index).group)++);
    }
    EXPECT_EQ(next_task, std::vector<int32_t>(7, 5));
  }
}

TEST(Planner, CoversRandomSteps) {
  std::mt19937 random(0);  // NOLINT(*-msc*, bugprone-random-generator-seed)
  const auto one_of = [&](std::initializer_list<int32_t> values) { return values.begin()[random() % values.size()]; };
  const auto up_to = [&](int32_t most) { return static_cast<int32_t>(random() % (most + 1)); };
  for (int round = 0; round < 400; ++round) {
    SCOPED_TRACE(round);
    Lengths lengths(one_of({1, 2, 5, 30, 200, 600}));
    const int32_t most_queries = one_of({1, 4, 40, 900});
    const int32_t most_keys = one_of({0, 100, 3000, 60'000});
    const bool is_ragged = up_to(1) == 0;
    for (auto& [len_q, len_k] : lengths) {
      len_q = is_ragged ? up_to(one_of({1, most_queries})) : most_queries;
      len_k = up_to(most_keys);
    }
    lengths.front().first = most_queries;
    Machine machine = kH100;
    machine.sms = one_of({1, 4, 40, 132});
    machine.has_pdl = up_to(1) == 0;
    const int32_t kv_heads = one_of({1, 2, 8});
    core::Scheduling scheduling;
    scheduling.splits = one_of({0, 0, 0, 0, 1, 3});
    scheduling.batch_invariant = up_to(5) == 0;
    Step(lengths, kv_heads * one_of({1, 4, 7, 16, 71}), kv_heads, machine, scheduling).expect_a_cover();
  }
}

TEST(Planner, LevelsTheChainsOfARaggedDecode) {
  Lengths lengths(100, {1, 500});
  lengths[40].second = 100'000;
  const Step step(lengths, 32, 8);
  std::vector<int32_t> loads;
  for (int32_t index = 0; index < step.route()[kSteps].chains; ++index) {
    const std::vector<Task> chain = step.chain(index);
    loads.push_back(std::transform_reduce(chain.begin(), chain.end(), 0, std::plus{},
                                          [&](const Task& task) { return step.tiles_of(kSteps, task); }));
  }
  EXPECT_LT(std::ranges::max(loads) * std::ssize(loads), 1.15 * std::reduce(loads.begin(), loads.end()));
}

TEST(Planner, SplitsOnlyTheLongTurnAmongShortOnes) {
  Lengths lengths(8, {100, 1000});
  lengths[3].second = 90'000;
  const std::vector<Task> tasks = Step(lengths, 32, 8).tasks(kPrompts);
  ASSERT_FALSE(tasks.empty());
  for (const Task& task : tasks) EXPECT_EQ(task.partial_token != kNone, task.sequence == 3);
}

TEST(Planner, SplitsOnlyATailWhereOneWaveWouldBeNearlyEmpty) {
  const std::vector<Task> tasks = Step({{34 * 32, 60'000}}, 32, 8).tasks(kPrompts);  // 272 items on 132 SMs
  const auto whole = std::ranges::count(tasks, kNone, &Task::partial_token);
  EXPECT_GE(whole, 24);
  EXPECT_LE(whole, 33);
  EXPECT_NE(tasks.back().partial_token, kNone);
}

TEST(Planner, LeavesAChunkTheSmsForOneWaveIfTheStepsCanSpareThem) {
  const auto clusters_beside = [](int32_t steps) {
    Lengths lengths(steps, {1, 1000});
    lengths.emplace_back(256, 5000);
    const Step step(lengths, 32, 8);
    step.expect_a_cover();
    return step.queue().clusters;
  };
  constexpr int32_t kChunkItems = 64;
  EXPECT_GE(clusters_beside(32), kChunkItems);
  EXPECT_LT(clusters_beside(256), kChunkItems);
}

TEST(Planner, KeepsTheStepsSmsBesidePromptsOfUnlikeLengths) {
  Lengths lengths(64, {1, 8000});
  lengths.insert(lengths.end(), {{2000, 2000}, {32, 14'000}});
  const Step step(lengths, 16, 2);
  EXPECT_LT(step.queue().clusters, kH100.sms / 2);
}

TEST(Planner, DoesNotSplitShortSequencesUnderALooseBound) {
  const std::vector<Task> tasks = Step(Lengths(4, {1, 60}), 32, 8).tasks(kSteps);
  EXPECT_EQ(tasks.size(), 4U);
}

TEST(Planner, GivesABatchInvariantSequenceTheSameSplitsInAnyBatch) {
  core::Scheduling invariant;
  invariant.batch_invariant = true;
  const auto first_tiles = [&](const Lengths& lengths) {
    std::vector<int32_t> tiles;
    for (const Task& task : Step(lengths, 32, 8, kH100, invariant).tasks(kSteps)) {
      if (task.sequence == 0) tiles.push_back(task.first_tile);
    }
    std::ranges::sort(tiles);
    return tiles;
  };
  EXPECT_EQ(first_tiles({{1, 5000}}).size(), 5U);
  EXPECT_EQ(first_tiles({{1, 5000}}), first_tiles({{1, 5000}, {700, 700}, {1, 90'000}}));
}

TEST(Route, GivesAMixedStepBothKernels) {
  const Step step({{1, 900}, {1, 4000}, {2000, 2000}}, 32, 8);
  for (const Task& task : step.tasks(kSteps)) EXPECT_LT(task.sequence, 2);
  for (const Task& task : step.tasks(kPrompts)) EXPECT_EQ(task.sequence, 2);
  EXPECT_TRUE(step.route()[kSteps] && step.route()[kPrompts]);
}

TEST(Route, KeepsAFewRowsWithTheStepsAtAnyPrice) {
  auto kernels = kKernels;
  kernels[0].efficiency /= 100;
  EXPECT_TRUE(Step(Lengths(64, {8, 3000}), 32, 8, kH100, {}, kernels).route()[kSteps]);
  EXPECT_TRUE(Step(Lengths(64, {9, 3000}), 32, 8, kH100, {}, kernels).route()[kPrompts]);
}

TEST(Route, TakesAnEmptyBatch) {
  const int32_t zero = 0;
  core::Problem problem;
  problem.shape = {8, 2, 128, 128};
  problem.batching.cu_seqlens_q = problem.batching.seqlens_k = {&zero, 1};
  EXPECT_NE(plan_shape(choose_route(problem, kH100, kKernels)), 0);
}

TEST(Route, PacksAGroupOfSevenWhole) {
  EXPECT_EQ(Step(Lengths(200, {50, 50}), 28, 4).route()[kPrompts].tiling.packing.heads, 7);
}

TEST(Route, KeepsAKernelsOnlyPacking) {
  KernelShape kernel = kKernels[0];
  kernel.heads = 2;
  EXPECT_EQ(Step({{1, 900}}, 32, 4, kH100, {}, {&kernel, 1}).route()[kSteps].tiling.packing.heads, 2);
}

core::Sparsity with_squares(const std::vector<int32_t>& counts, int64_t rows) {
  core::Sparsity sparsity;
  sparsity.block_mask.block_size = sparsity.block_mask.block_queries = 128;
  sparsity.block_mask.counts = {counts.data(), {rows, 0, 1}, 1};
  sparsity.block_mask.indices.data = counts.data();
  return sparsity;
}

TEST(Planner, SplitsTheOneBlockThatVisitsEveryTileAndStartsWithIt) {
  constexpr int32_t kTokens = 32768;
  constexpr int32_t kWideBlock = 100;
  std::vector<int32_t> counts(kTokens / 128, 2);
  counts[kWideBlock] = 512;
  const core::Sparsity squares = with_squares(counts, 0);
  std::vector<int32_t> first_keys(kTokens);
  for (int32_t query = 0; query < kTokens; ++query)
    first_keys[query] = query / 128 == kWideBlock ? 0 : kTokens + query - 127;
  core::Sparsity ranges;
  ranges.ranges.first_key = {first_keys.data(), 0, 1};

  for (const core::Sparsity& sparsity : {squares, ranges}) {
    const Step step({{kTokens, 2 * kTokens}}, 2, 2, kH100, {}, kKernels, &sparsity);
    step.expect_a_cover();
    const std::vector<Task> tasks = step.tasks(kPrompts);
    EXPECT_EQ(tasks.front().first_query, kWideBlock * 128);
    EXPECT_GE(std::ranges::count(tasks, kWideBlock * 128, &Task::first_query), 16);
    EXPECT_EQ(std::ranges::count(tasks, kNone, &Task::partial_token), counts.size() - 1);
  }
}

TEST(Planner, GivesChainsEqualSharesOfTheVisitedTiles) {
  constexpr int32_t kKeys = 100'000;
  std::vector<int32_t> counts(64, 8);
  counts[5] = 700;
  const core::Sparsity sparsity = with_squares(counts, 1);
  const Step step(Lengths(counts.size(), {1, kKeys}), 32, 8, kH100, {}, kKernels, &sparsity);
  step.expect_a_cover();
  const int32_t chains = step.route()[kSteps].chains;
  const double mean = std::reduce(counts.begin(), counts.end()) / static_cast<double>(chains);
  for (int32_t chain = 0; chain < chains; ++chain) {
    double squares = 0;
    for (const Task& task : step.chain(chain))
      squares += counts[task.sequence] * step.tiles_of(kSteps, task) * 64.0 / kKeys;
    EXPECT_LT(squares, 1.25 * mean);
  }
}

TEST(Route, CountsVisitsOnlyWhereMuchIsAtStake) {
  const auto pays = [](int32_t tokens, const core::Scheduling& scheduling) {
    core::Problem problem = Step({{tokens, tokens}}, 16, 16, kH100, scheduling).problem();
    problem.batching.seqlens_k = {};
    problem.batching.max_len_k = tokens;
    return pays_to_count_visits(problem, choose_route(problem, kH100, kKernels));
  };
  EXPECT_FALSE(pays(2048, {}));
  EXPECT_TRUE(pays(32768, {}));
  core::Scheduling invariant;
  invariant.batch_invariant = true;
  EXPECT_FALSE(pays(32768, invariant));
}

core::Problem uniform_batch(int32_t len_q, int32_t len_k, int32_t heads) {
  core::Problem problem = Step({{len_q, len_k}}, heads, heads).problem();
  problem.batching.seqlens_k = {};
  problem.batching.max_len_k = len_k;
  problem.rules.right = core::kUnbounded;
  return problem;
}

TEST(Route, PricesTheMTilesThatHaveNoQuery) {
  KernelShape saving = kKernels[1];
  saving.idle_saving = 0.3F;
  const auto prompts = [](int32_t len_q, const KernelShape& kernel) {
    return choose_route(uniform_batch(len_q, 4096, 1000), kH100, {&kernel, 1})[kPrompts];
  };
  EXPECT_TRUE(prompts(130, saving).ends_light);
  EXPECT_LT(prompts(130, saving).time, prompts(130, kKernels[1]).time);
  EXPECT_FALSE(prompts(200, saving).ends_light);
  EXPECT_EQ(prompts(200, saving).time, prompts(200, kKernels[1]).time);
}

TEST(Route, GivesNoSplitsToAKernelThatCannotLeavePartials) {
  KernelShape kernel = kKernels[1];
  const auto splits = [&](const core::Problem& problem) {
    return choose_route(problem, kH100, {&kernel, 1})[kPrompts].splits;
  };
  for (const core::Problem& problem : {uniform_batch(2000, 50'000, 1), Step({{2000, 50'000}}, 1, 1).problem()}) {
    kernel.can_split = true;
    EXPECT_GT(splits(problem), 1);
    kernel.can_split = false;
    EXPECT_EQ(splits(problem), 1);
  }
}

TEST(Route, StartsAUniformSequenceWithItsLongestBlock) {
  const auto first_block = [](const core::Problem& problem) {
    return task_list(problem, choose_route(problem, kH100, kKernels)[kPrompts], nullptr).uniform.block_of(0);
  };
  core::Problem problem = uniform_batch(1030, 1030, 64);
  EXPECT_EQ(first_block(problem), 0);
  problem.rules.right = 0;
  EXPECT_EQ(first_block(problem), 8);
}

TEST(Route, DrawsEqualItemsOnlyWhereTheyHideTheDraw) {
  KernelShape kernel = kKernels[1];
  kernel.draw_time = 10;
  const auto delivery = [&](int32_t len_k) {
    const core::Problem problem = uniform_batch(8192, len_k, 64);
    return uniform_queue(problem, choose_route(problem, kH100, {&kernel, 1})[kPrompts]).delivery;
  };
  EXPECT_EQ(delivery(64), Delivery::kDealtAhead);
  EXPECT_EQ(delivery(4096), Delivery::kDrawn);
}

TEST(Route, SchedulesKeyListsByTheirWidth) {
  const int32_t length = 100'000;
  core::Sparsity sparsity;
  sparsity.lists = {.indices = {.data = &length}, .counts = {}, .width = 512, .block_size = 4};
  core::Problem problem;
  problem.sparsity = &sparsity;
  problem.batching.batch = problem.batching.q_tokens = problem.batching.max_len_q = 1;
  problem.batching.seqlens_k = {&length, 1};
  problem.batching.max_len_k = length;
  const core::Problem scheduled = scheduled_for_lists(problem);
  EXPECT_EQ(scheduled.batching.max_len_k, 2048);
  EXPECT_FALSE(needs_plan(scheduled));
}

TEST(Route, FollowsTheTensorRate) {
  Machine slow = kH100;
  slow.sm_flops /= 6;
  const Lengths drafts(64, {4, 3000});
  EXPECT_TRUE(Step(drafts, 32, 8).route()[kSteps]);
  EXPECT_GT(Step(drafts, 32, 8, slow).route()[kSteps].costs.busy_tile,
            Step(drafts, 32, 8).route()[kSteps].costs.busy_tile);
  EXPECT_TRUE(Step(Lengths(64, {200, 3000}), 32, 8).route()[kPrompts]);
}

}  // namespace
}  // namespace heedful::plan
