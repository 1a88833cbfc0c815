// Stream-K for a small step that comes with no plan. The planner's kernel would take as long as the step itself, so
// every warp that needs a task or a slice works it out, with a lane for each sequence.
#pragma once

#include "cuda/arch/thread.cuh"
#include "plan/task_list.hpp"

namespace heedful::gpu {

// Whole warps use this. A split of sequence s on chain c has partial and slice number s + c.
class WarpPlan {
 public:
  HEEDFUL_DEVICE WarpPlan(const core::Problem& problem, const plan::TaskList& list, int32_t tile_keys)
      : problem_(problem), list_(list) {
    static_assert(plan::kMaxWarpPlanned == arch::kWarpThreads);
    const int32_t batch = problem.batching.batch;
    const core::Sequence sequence = core::resolve_sequence(problem.batching, min(arch::lane(), batch - 1));
    task_ = plan::whole_task(problem.rules, list.tiling, 0, 0, problem.batching.q_tokens, sequence.len_k, 0);
    const int32_t tiles = arch::lane() < batch && !sequence.fault ? task_.tiles(tile_keys) : 0;
    // With chains to spare, each sequence starts one of its own, so that none has two items.
    const bool pads = 4 * batch <= list.chains;
    range_ = max(core::ceil_div(arch::warp_sum(tiles), pads ? list.chains - batch + 1 : list.chains), list.min_range);
    const int32_t length = pads ? core::round_up(tiles, range_) : tiles;
    end_ = arch::inclusive_sum(length);
    start_ = end_ - length;
    first_chain_ = start_ / range_;
    splits_ = tiles == 0 ? 0 : ((end_ - 1) / range_) - first_chain_ + 1;
  }

  // As in the planner's table, an index is a chain's number for its first task, and else `chains` plus a sequence.
  HEEDFUL_DEVICE plan::Task task(int32_t chain, int32_t index) const {
    const int32_t first = chain * range_;
    const uint32_t on_chain = __ballot_sync(arch::kAllLanes, splits_ != 0 && end_ > first && start_ < first + range_);
    const uint32_t left = on_chain & (~0U << max(index - list_.chains, 0));
    const int sequence = __ffs(static_cast<int>(left)) - 1;
    const uint32_t later = left & (left - 1);
    const auto of_sequence = [&](int32_t value) { return __shfl_sync(arch::kAllLanes, value, sequence); };
    const auto range_of = [&](core::KeyRange keys) {
      return core::KeyRange{of_sequence(keys.begin), of_sequence(keys.end)};
    };
    plan::Task task = task_;
    task.sequence = sequence;
    task.len_k = of_sequence(task_.len_k);
    task.first_tile = of_sequence(max(first - start_, 0));
    task.end_tile = of_sequence(end_ > first + range_ ? first + range_ - start_ : core::kMaxTokens);
    task.partial_token = of_sequence(splits_) > 1 ? (sequence + chain) * task.len_q : plan::kNone;
    task.keys.reachable.sinks = range_of(task_.keys.reachable.sinks);
    task.keys.reachable.window = range_of(task_.keys.reachable.window);
    task.keys.common = range_of(task_.keys.common);
    task.next = later == 0 ? plan::kNone : list_.chains + __ffs(static_cast<int>(later)) - 1;
    return task;
  }

  // A number that belongs to no split gives a slice with no queries.
  HEEDFUL_DEVICE plan::CombineSlice slice(int32_t number) const {
    const int32_t first = arch::lane() + first_chain_;
    const uint32_t owner = __ballot_sync(arch::kAllLanes, splits_ > 1 && number >= first && number < first + splits_);
    const int sequence = max(__ffs(static_cast<int>(owner)) - 1, 0);
    const int32_t first_number = __shfl_sync(arch::kAllLanes, first, sequence);
    const int32_t queries = owner == 0 ? 0 : problem_.batching.q_tokens;
    const int32_t splits = __shfl_sync(arch::kAllLanes, splits_, sequence);
    return {sequence,      0, queries, first_number * queries, splits, owner == 0 ? 0 : number - first_number,
            max(splits, 1)};
  }

 private:
  const core::Problem& problem_;
  const plan::TaskList& list_;
  plan::Task task_;  // this and the next four are of the lane's sequence
  int32_t start_;    // on the line of all tiles
  int32_t end_;
  int32_t first_chain_;
  int32_t splits_;
  int32_t range_;  // a chain's tiles
};

}  // namespace heedful::gpu
