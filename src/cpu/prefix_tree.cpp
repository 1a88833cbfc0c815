#include "cpu/prefix_tree.hpp"

#include <algorithm>
#include <span>

#include "core/sharing.hpp"
#include "cpu/schedule.hpp"

namespace heedful::cpu {
namespace {

// Each of a sequence's runs keeps a copy of its queries and a partial, so this bounds the memory.
constexpr int32_t kMaxRuns = 8;

// How many keys at the start of a sequence it could share.
int32_t shareable_keys(const core::Problem& problem, const Sequence& sequence) {
  // A sequence with a block's rows of its own has nothing to gain.
  if (sequence.leftpad != 0 || row_count(problem.shape, sequence.len_q) > kMinBlockRows) return 0;
  return core::shareable_keys(problem.rules, sequence.len_q, sequence.len_k);
}

struct Member {
  int32_t sequence;
  int32_t table_row;
  int32_t keys;
  int32_t queries;
};

// Sequences whose first `agreed` keys are the same. Their first `taken` are already in `runs` runs.
struct Branch {
  std::span<Member> members;
  int32_t agreed;
  int32_t taken;
  int32_t runs;
};

class TreeSearch {
 public:
  TreeSearch(const Kernels& kernels, const core::Problem& problem)
      : kernels_(kernels), shape_(problem.shape), batching_(problem.batching) {}

  std::vector<SharedRun> runs_of(std::span<Member> members) && {
    branch_out({members, 0, 0, 0});
    while (!open_.empty()) {
      Branch branch = open_.back();
      open_.pop_back();
      branch.agreed = end_of_agreement(branch);
      // A run that does not pay is left to the branches, whose runs then start where it would have.
      take_if_cheaper(branch);
      if (branch.runs < kMaxRuns) branch_out(branch);
    }
    return std::move(runs_);
  }

 private:
  int32_t page_of(const Member& member, int32_t key) const {
    return batching_.page_table.at(member.table_row, core::page_column(batching_, key));
  }

  int32_t end_of_agreement(const Branch& branch) const {
    const int64_t page_size = batching_.page_size;
    const Member& first = branch.members.front();
    int64_t end = std::ranges::min(branch.members, {}, &Member::keys).keys;
    for (const Member& member : branch.members.subspan(1)) {
      for (int64_t column = branch.agreed / page_size; column * page_size < end; ++column) {
        const auto page = [&](const Member& of) { return batching_.page_table.at(of.table_row, column); };
        if (page(member) != page(first)) end = column * page_size;
      }
    }
    return static_cast<int32_t>(end);
  }

  bool has_many_rows(int32_t queries) const { return &kernel_for(kernels_, shape_, queries) == kernels_.for_many_rows; }

  // The many-rows kernel pads its rows to whole vectors, and converting a key costs it as much as four more.
  double cost(int32_t queries, int32_t keys) const {
    const int64_t rows = row_count(shape_, queries);
    const int64_t paid = has_many_rows(queries) ? core::round_up<int64_t>(rows, kLineFloats) + 4 : rows;
    return cost_of(shape_, 1, static_cast<double>(paid), keys);
  }

  // One way to stack a branch's members in runs.
  struct Stacks {
    std::vector<SharedRun> runs;
    double cost = 0;
  };

  // 20 rows cost less as two stacks of few rows than as one that the many-rows kernel pads to 32.
  Stacks stack(const Branch& branch, bool keeps_rows_few) const {
    // A row's query is copied and its partial is stored and merged. Each costs about as much as starting the row.
    constexpr double kMoreStarts = 3;
    const core::KeyRange keys{branch.taken, branch.agreed};
    Stacks stacks;
    for (auto member = branch.members.begin(); member != branch.members.end();) {
      SharedRun& run = stacks.runs.emplace_back(SharedRun{keys, {}});
      int32_t queries = 0;
      for (; member != branch.members.end(); ++member) {
        if (keeps_rows_few && queries > 0 && has_many_rows(queries + member->queries)) break;
        queries += member->queries;
        run.sharers.push_back(member->sequence);
      }
      stacks.cost += cost(queries, keys.size()) + (kMoreStarts * cost(queries, 0));
    }
    return stacks;
  }

  void take_if_cheaper(Branch& branch) {
    double apart = 0;
    for (const Member& member : branch.members) {
      apart += cost(member.queries, branch.agreed - branch.taken) - cost(member.queries, 0);
    }
    const Stacks whole = stack(branch, false);
    const Stacks cut = stack(branch, true);
    const Stacks& best = cut.cost < whole.cost ? cut : whole;
    if (best.cost >= apart) return;
    runs_.insert(runs_.end(), best.runs.begin(), best.runs.end());
    branch.taken = branch.agreed;
    ++branch.runs;
  }

  // Opens a branch for each page that several members go on with.
  void branch_out(const Branch& branch) {
    const auto next_page = [&](const Member& member) {
      return member.keys > branch.agreed ? page_of(member, branch.agreed) : -1;
    };
    std::ranges::sort(branch.members, {},
                      [&](const Member& each) { return std::pair(next_page(each), each.sequence); });
    for (auto first = branch.members.begin(); first != branch.members.end();) {
      const int32_t page = next_page(*first);
      const auto end = std::ranges::upper_bound(first, branch.members.end(), page, {}, next_page);
      if (page >= 0 && end - first > 1) open_.push_back({{first, end}, branch.agreed, branch.taken, branch.runs});
      first = end;
    }
  }

  const Kernels& kernels_;
  const core::Shape& shape_;
  const core::Batching& batching_;
  std::vector<Branch> open_;
  std::vector<SharedRun> runs_;
};

}  // namespace

std::vector<SharedRun> find_shared_runs(const Kernels& kernels, const core::Problem& problem, Sequences sequences) {
  if (!problem.batching.page_table || !problem.scheduling.planner_chooses_splits() || !core::scores_alike(problem))
    return {};
  std::vector<Member> members;
  for (int32_t index = 0; index < std::ssize(sequences); ++index) {
    const Sequence& sequence = sequences[index];
    if (const int32_t keys = shareable_keys(problem, sequence); keys > 0) {
      members.push_back({index, sequence.slots.outer, keys, sequence.len_q});
    }
  }
  return TreeSearch(kernels, problem).runs_of(members);
}

}  // namespace heedful::cpu
