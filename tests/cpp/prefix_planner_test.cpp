// The planner's search for shared prefixes, and its schedule of them.
#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "planner_harness.hpp"

namespace heedful::plan {
namespace {

constexpr int32_t kTileKeys = kKernels[0].tile_keys;

struct Request {
  int32_t len_q;
  std::vector<int32_t> pages;
};

// Hands out pages that no other request has.
class Pool {
 public:
  std::vector<int32_t> after(std::vector<int32_t> pages, int32_t more) {
    for (; more > 0; --more) pages.push_back(next_++);
    return pages;
  }

 private:
  int32_t next_ = 0;
};

class SharedStep {
 public:
  SharedStep(const std::vector<Request>& requests, int32_t page_size, const core::Shape& shape,
             const Machine& machine = kH100)
      : machine_(machine) {
    core::Batching& batching = problem_.batching;
    size_t width = 1;
    for (const Request& request : requests) width = std::max(width, request.pages.size());
    for (const auto& [len_q, pages] : requests) {
      offsets_.push_back(offsets_.back() + len_q);
      keys_.push_back(static_cast<int32_t>(pages.size()) * page_size);
      table_.insert(table_.end(), pages.begin(), pages.end());
      table_.resize(keys_.size() * width, -1);
      batching.max_len_q = std::max(batching.max_len_q, len_q);
    }
    batching.batch = batching.k_rows = static_cast<int32_t>(requests.size());
    batching.k_slots = batching.max_len_k = static_cast<int32_t>(width) * page_size;
    batching.page_size = page_size;
    batching.page_table = {table_.data(), static_cast<int64_t>(width), 1};
    batching.seqlens_k = {keys_.data(), 1};
    batching.cu_seqlens_q = {offsets_.data(), 1};
    batching.q_tokens = offsets_.back();
    problem_.shape = shape;
    problem_.v.dtype = core::DType::kBFloat16;
    problem_.rules.right = 0;
    problem_.scheduling.plan = this;
    route_ = choose_route(problem_, machine, kKernels);
    memory_ = run_planner(problem_, machine, route_, bytes_, &shared_keys_);
  }

  int64_t shared_keys() const { return shared_keys_; }
  int32_t chains() const { return route_[kSteps].chains; }

  std::vector<Task> shared_tasks(int32_t chain) const {
    const Task* const table = memory_.sharing.tasks + chains();
    return follow(table[chain], table);
  }

  std::vector<Task> own_tasks(int32_t chain) const {
    const Task* const table = memory_.lists[kSteps].tasks;
    if (shared_tasks(chain).empty()) return follow(table[chain], table);
    EXPECT_EQ(table[chain].sequence, kNone);
    return follow(memory_.sharing.tasks[chain], table);
  }

  // Each query of a step must meet each of its keys once, on its own pages, and leave partials that its slice covers.
  void expect_a_cover() const {
    std::map<int32_t, std::map<int32_t, Piece>> by_row;
    for (int32_t chain = 0; chain < chains(); ++chain) {
      for (const Task& task : shared_tasks(chain)) {
        const core::KeyRange keys = keys_of(task);
        const StackedQuery* const stacked = memory_.sharing.queries + task.first_row;
        ASSERT_LE(task.len_q, route_[kSteps].stack_queries);
        for (const StackedQuery& query : std::span(stacked, task.len_q)) {
          for (const int32_t key : {keys.begin, keys.end - 1})
            EXPECT_EQ(page_of(query.sequence, key), page_of(stacked->sequence, key));
          const Piece piece{keys.end, query.partial_token + (task.partial_token * query.len_q)};
          ASSERT_TRUE(by_row[query.row].emplace(keys.begin, piece).second);
        }
      }
      for (const Task& task : own_tasks(chain)) {
        for (int32_t query = 0; query < task.len_q; ++query) {
          const Piece piece{keys_of(task).end, task.partial_token == kNone ? kNone : task.partial_token + query};
          ASSERT_TRUE(by_row[task.first_row + query].emplace(keys_of(task).begin, piece).second);
        }
      }
    }
    for (size_t sequence = 0; sequence < keys_.size(); ++sequence) {
      const int32_t len_q = offsets_[sequence + 1] - offsets_[sequence];
      for (int32_t query = 0; query < len_q && len_q <= route_[kSteps].max_len_q; ++query) {
        expect_pieces(by_row[offsets_[sequence] + query], static_cast<int32_t>(sequence), query);
      }
    }
  }

 private:
  struct Piece {
    int32_t end;
    int32_t partial_token;
  };

  static std::vector<Task> follow(const Task& first, const Task* table) {
    if (first.sequence == kNone) return {};
    std::vector<Task> tasks{first};
    while (tasks.back().next != kNone) tasks.push_back(table[tasks.back().next]);
    return tasks;
  }

  static core::KeyRange keys_of(const Task& task) {
    const core::KeyRange all = task.keys.reachable.window;
    const int32_t end_tile = std::min(task.end_tile, task.tiles(kTileKeys));
    return {all.begin + (task.first_tile * kTileKeys), std::min(all.begin + (end_tile * kTileKeys), all.end)};
  }

  int32_t page_of(int32_t sequence, int32_t key) const {
    return problem_.batching.page_table.at(sequence, key / problem_.batching.page_size);
  }

  void expect_pieces(const std::map<int32_t, Piece>& pieces, int32_t sequence, int32_t query) const {
    const std::span slices(memory_.slices, memory_.header->slices);
    const auto slice = std::ranges::find(slices, sequence, &CombineSlice::sequence);
    ASSERT_EQ(slice == slices.end() ? 1 : slice->splits, std::ssize(pieces));
    int32_t next_key = 0;
    int32_t split = 0;
    for (const auto& [begin, piece] : pieces) {
      EXPECT_EQ(begin, std::exchange(next_key, piece.end));
      EXPECT_EQ(piece.partial_token,
                pieces.size() == 1 ? kNone : slice->first_token + (split++ * slice->queries) + query);
      EXPECT_LT(piece.partial_token, partial_tokens(problem_, machine_.sms));
    }
    EXPECT_EQ(next_key, keys_[sequence]);
  }

  Machine machine_;
  std::vector<int32_t> offsets_{0};
  std::vector<int32_t> keys_;
  std::vector<int32_t> table_;
  core::Problem problem_;
  Route route_{};
  std::vector<std::byte> bytes_;
  PlanMemory memory_{};
  int64_t shared_keys_ = -1;
};

constexpr core::Shape kLlama{32, 8, 128, 128};

TEST(PrefixPlanner, CoversRandomTrees) {
  std::mt19937 random(0);  // NOLINT(*-msc*, bugprone-random-generator-seed)
  const auto one_of = [&](std::initializer_list<int32_t> values) { return values.begin()[random() % values.size()]; };
  const auto up_to = [&](size_t most) { return static_cast<int32_t>(random() % (most + 1)); };
  int shared = 0;
  constexpr int kRounds = 200;
  for (int round = 0; round < kRounds; ++round) {
    SCOPED_TRACE(round);
    const int32_t page_size = one_of({1, 16, 48, 256});
    const int32_t most_queries = one_of({1, 1, 3, 90});
    const int32_t most_pages = (one_of({300, 4000}) / page_size) + 1;
    Pool pool;
    std::vector<Request> requests{{1, pool.after({}, 4 * most_pages)}};
    for (int32_t left = one_of({1, 7, 40, 600}); left > 0; --left) {
      std::vector<int32_t> pages = requests[up_to(std::min<size_t>(requests.size() - 1, one_of({2, 30})))].pages;
      pages.resize(pages.size() * one_of({0, 1, 2, 4, 4}) / 4);
      requests.push_back({up_to(3) == 0 ? up_to(most_queries) : 1, pool.after(pages, 1 + up_to(most_pages / 4))});
    }
    std::ranges::shuffle(requests, random);
    Machine machine = kH100;
    machine.sms = one_of({1, 4, 40, 132});
    const int32_t kv_heads = one_of({1, 2, 8});
    const SharedStep step(requests, page_size, {kv_heads * one_of({1, 4, 7, 16}), kv_heads, 128, 128}, machine);
    step.expect_a_cover();
    shared += step.shared_keys() > 0 ? 1 : 0;
  }
  EXPECT_GT(shared, kRounds / 2);
}

TEST(PrefixPlanner, FindsATreeWhereverItsMembersLie) {
  Pool pool;
  const std::vector<int32_t> system = pool.after({}, 128);
  const std::array prompts{pool.after(system, 512), pool.after(system, 256), system, std::vector<int32_t>{}};
  std::vector<Request> requests;
  requests.reserve(64);
  for (int index = 0; index < 64; ++index) requests.push_back({1, pool.after(prompts.at(index % 4), 9)});
  EXPECT_EQ(SharedStep(requests, 16, kLlama).shared_keys(), 16 * ((47 * 128) + (15 * 512) + (15 * 256)));
}

TEST(PrefixPlanner, LeavesAPrefixThatDoesNotPay) {
  Pool pool;
  const std::vector<int32_t> prompt = pool.after({}, 4);
  EXPECT_EQ(SharedStep({{1, pool.after(prompt, 50)}, {1, pool.after(prompt, 50)}}, 16, kLlama).shared_keys(), 0);
}

TEST(PrefixPlanner, MakesNoMorePrefixesThanItHasRoomFor) {
  Pool pool;
  const std::vector<int32_t> first = pool.after({}, 4096);
  std::vector<int32_t> second = first;
  for (size_t column = 2; column < second.size(); column += 3) second[column] = pool.after({}, 1)[0];
  const SharedStep step({{1, first}, {1, second}}, 256, kLlama);
  std::set<int32_t> stacks;
  for (int32_t chain = 0; chain < step.chains(); ++chain) {
    for (const Task& task : step.shared_tasks(chain)) stacks.insert(task.first_row);
  }
  EXPECT_EQ(stacks.size(), 2);
}

TEST(PrefixPlanner, ReadsOwnKeysBesideThePrefix) {
  Pool pool;
  const std::vector<int32_t> prompt = pool.after({}, 512);
  std::vector<Request> requests;
  requests.reserve(32);
  for (int index = 0; index < 32; ++index) requests.push_back({1, pool.after(prompt, 50)});
  const SharedStep step(requests, 16, kLlama);
  int32_t sharing = 0;
  for (int32_t chain = 0; chain < step.chains(); ++chain) sharing += step.shared_tasks(chain).empty() ? 0 : 1;
  EXPECT_GT(sharing, step.chains() / 6);
  EXPECT_LT(sharing, step.chains() * 2 / 3);
}

}  // namespace
}  // namespace heedful::plan
