#include "plan/memory.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/sparsity.hpp"
#include "plan/fixed_splits.hpp"

namespace heedful::plan {
namespace {

int64_t all_tokens(const core::Batching& batching) {
  return batching.cu_seqlens_q ? batching.q_tokens : int64_t{batching.batch} * batching.q_tokens;
}

// The most tokens of partials that the call's own options can ask for.
int64_t fixed_partial_tokens(const core::Problem& problem) {
  const core::Scheduling& scheduling = problem.scheduling;
  const int64_t splits = max_fixed_splits(scheduling, problem.batching.max_len_k, kMinTileKeys);
  if (splits == 1) return 0;
  int64_t tokens = all_tokens(problem.batching);
  if (scheduling.splits == 0 && !scheduling.splits_per_sequence) {
    tokens = core::min(tokens, int64_t{problem.batching.batch} * max_invariant_split_queries(problem.shape));
  }
  if (tokens > core::kMaxTokens / splits) {
    core::fail(HEEDFUL_UNSUPPORTED, scheduling.batch_invariant ? "batch_invariant" : "splits", ": ", splits,
               " splits for each of ", tokens, " queries are too many; give fewer splits");
  }
  return tokens * splits;
}

// The most queries that can share prefixes.
int64_t sharer_tokens(const core::Batching& batching) {
  return core::min(all_tokens(batching), int64_t{batching.batch} * kMaxStackQueries);
}

// This allows each of those four prefixes. Where their partials would be large, it allows each sequence three.
int32_t max_stacked_queries(const core::Problem& problem) {
  constexpr int64_t kAmpleBytes = int64_t{16} << 20U;
  constexpr int64_t kMaxQueries = 1 << 24;
  const int64_t ample =
      core::max(kAmpleBytes / Partials::at(nullptr, problem.shape).token_bytes(), int64_t{3} * problem.batching.batch);
  return static_cast<int32_t>(std::min({4 * sharer_tokens(problem.batching), ample, kMaxQueries}));
}

}  // namespace

int64_t max_blocks(const core::Batching& batching, int32_t block_queries) {
  const int64_t padded = int64_t{batching.batch} * core::ceil_div(batching.max_len_q, block_queries);
  return core::min(padded, (all_tokens(batching) / block_queries) + batching.batch);
}

int32_t partial_budget_tokens(const core::Problem& problem, int32_t sms) {
  constexpr int64_t kMaxItemBytes = int64_t{36} * 1024;  // 128 rows of dim 128
  const Partials partials = Partials::at(nullptr, problem.shape);
  const int64_t rows = core::min(int64_t{problem.batching.max_len_q} * problem.shape.gqa_ratio(), kMaxItemBytes);
  const int64_t item_bytes = core::min(rows * partials.row_bytes, kMaxItemBytes);
  return static_cast<int32_t>(max_split_tasks(sms) * item_bytes / partials.token_bytes());
}

// A stacked query has a partial for its prefix, and its sequence's own keys then need one too. The rest is for splits.
int32_t sharing_budget_tokens(const core::Problem& problem, int32_t sms) {
  constexpr int64_t kStackBytes = int64_t{18} * 1024;  // 64 rows of dim 128
  const int64_t stacked = max_stacked_queries(problem);
  return static_cast<int32_t>(
      stacked + core::min(stacked, sharer_tokens(problem.batching)) +
      (max_split_tasks(sms) * kStackBytes / Partials::at(nullptr, problem.shape).token_bytes()));
}

PlanMemory take_plan(Allocator& allocator, const core::Problem& problem, int32_t sms, bool shares) {
  if (!needs_plan(problem)) return {};
  const core::Batching& batching = problem.batching;
  const int64_t sequences = batching.batch + int64_t{1};
  const int64_t blocks =
      max_blocks(batching, core::has_lists(problem) ? 1 : core::max(kMinKernelRows / problem.shape.gqa_ratio(), 1));
  // A split has at least one token of partials.
  const int64_t fixed_tasks =
      problem.scheduling.planner_chooses_splits()
          ? 0
          : core::min(fixed_partial_tokens(problem),
                      blocks * max_fixed_splits(problem.scheduling, batching.max_len_k, kMinTileKeys));
  const int64_t split_tasks = fixed_tasks + max_split_tasks(sms);
  const int64_t empty_slices = (all_tokens(batching) / empty_slice_tokens(problem.shape)) + sequences;
  PlanMemory memory{.sequences = allocator.take<PlannedSequence>(sequences),
                    .header = allocator.take<PlanHeader>(1),
                    .slices = allocator.take<CombineSlice>((2 * split_tasks) + empty_slices + (shares ? sequences : 0)),
                    .lists = {},
                    .sharing = {}};
  for (PlanMemory::List& list : memory.lists) {
    list = {allocator.take<Task>(blocks + split_tasks), allocator.take<int32_t>(sequences),
            allocator.take<BlockRecord>(blocks)};
  }
  if (shares) {
    // A shared task has a stacked query, or else is a split.
    const int32_t stacked = max_stacked_queries(problem);
    memory.sharing = {allocator.take<Task>(stacked + (int64_t{2} * max_split_tasks(sms))),
                      allocator.take<StackedQuery>(stacked), stacked, allocator.take<Prefix>(batching.batch),
                      allocator.take<Sharer>(batching.batch)};
  }
  return memory;
}

int64_t partial_tokens(const core::Problem& problem, int32_t sms) {
  if (!problem.scheduling.planner_chooses_splits()) return fixed_partial_tokens(problem);
  // Sink tokens can add a tile, and a plan by warps leaves a gap after each sequence.
  const int64_t max_tiles = core::ceil_div(problem.batching.max_len_k, kMinTileKeys) + int64_t{2};
  // Whether the call has a plan must not matter, since a caller may ask for the size without it.
  const int64_t shared =
      may_share(problem) && problem.batching.page_size != 0 ? sharing_budget_tokens(problem, sms) : 0;
  return core::min<int64_t>(partial_budget_tokens(problem, sms) + shared, all_tokens(problem.batching) * max_tiles);
}

Partials take_partials(Allocator& allocator, const core::Problem& problem, int32_t sms) {
  const int64_t bytes = partial_tokens(problem, sms) * Partials::at(nullptr, problem.shape).token_bytes();
  return Partials::at(allocator.take<std::byte>(bytes), problem.shape);
}

}  // namespace heedful::plan
