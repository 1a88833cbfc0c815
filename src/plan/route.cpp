#include "plan/route.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "core/sparsity.hpp"
#include "plan/fixed_splits.hpp"
#include "plan/memory.hpp"
#include "plan/segments.hpp"

namespace heedful::plan {
namespace {

// The uniform batch that stands for a call when kernels are priced.
struct Typical {
  int32_t sequences;
  int32_t len_q;
  int32_t len_k;
  int32_t long_len_k;  // a second length at which to price a cache, or 0
  bool is_ragged;      // its last block of queries is then half full on average
};

// Under a CUDA graph `max_seqlen_k` is the longest possible context, and says nothing of the real lengths. So a cache
// is priced at both of these lengths, and the best geometric mean wins.
constexpr int32_t kTypicalKeys = 1024;
constexpr int32_t kLongKeys = 32768;

Typical typical_of(const core::Problem& problem) {
  const core::Batching& batching = problem.batching;
  const int32_t batch = core::max(batching.batch, 1);
  Typical typical{batch, core::max(batching.max_len_q, 1), batching.max_len_k, 0, !batching.uniform_q()};
  if (batching.cu_seqlens_q) {
    const int32_t mean = core::clamp(batching.q_tokens / batch, 1, typical.len_q);
    // Beside a cache's steps, a few long prompts hold most of the tokens.
    typical.len_q = batching.seqlens_k ? core::max(mean, typical.len_q / 2) : mean;
    typical.sequences = core::max(batching.q_tokens / typical.len_q, 1);
  }
  if (batching.seqlens_k) {
    typical.len_k = core::min(batching.max_len_k, core::max(kTypicalKeys, typical.len_q));
    typical.long_len_k = core::min(batching.max_len_k, kLongKeys);
  } else if (batching.cu_seqlens_k) {
    typical.len_k = core::min(batching.max_len_k, batching.k_slots / batch);
  }
  return typical;
}

// One kernel with one GQA packing.
struct Candidate {
  const KernelShape* kernel = nullptr;
  int32_t heads = 1;
  int32_t query_groups = 1;
  int32_t value_slices = 1;
  int32_t groups = 1;
  int32_t block_queries = 1;
  int32_t group_clusters = 1;
  int32_t clusters = 1;
  Costs costs{};
  float last_block_share = 1;  // of a whole block's time
  int32_t splits = 1;
  float time = core::kInfinity;
};

class Router {
 public:
  Router(const core::Problem& problem, const Machine& machine, std::span<const KernelShape> kernels)
      : problem_(problem),
        machine_(machine),
        kernels_(kernels),
        gqa_ratio_(problem.shape.gqa_ratio()),
        budget_tokens_(partial_budget_tokens(problem, machine.sms)) {}

  Route route() const {
    constexpr Typical kInvariantSteps{64, 1, kTypicalKeys, kLongKeys, false};
    constexpr Typical kInvariantPrompts{8, 2 * kTypicalKeys, 2 * kTypicalKeys, 0, false};
    const core::Batching& batching = problem_.batching;
    const bool invariant = problem_.scheduling.batch_invariant;
    const Typical typical = typical_of(problem_);
    const Candidate prompts = cheapest(Dispatch::kQueue, invariant ? kInvariantPrompts : typical);
    if (prompts.kernel == nullptr) return only(cheapest(Dispatch::kChains, invariant ? kInvariantSteps : typical));

    if (invariant || (!batching.uniform_q() && batching.seqlens_k)) {
      const Candidate steps = cheapest(
          Dispatch::kChains,
          invariant ? kInvariantSteps : Typical{core::max(batching.batch, 1), 1, typical.len_k, 0, false}, true);
      const int32_t few = steps.kernel->rows / steps.heads;
      if (batching.max_len_q > few) {
        if (!may_have_sequence_up_to(few)) return only(prompts);
        return {list_of(steps, 1, few), list_of(prompts, few + 1, core::kMaxTokens)};
      }
      if (invariant) return only(steps);
    }
    const Candidate steps = is_short() ? cheapest(Dispatch::kChains, typical) : Candidate{};
    return only((is_step() && steps.kernel != nullptr) || steps.time < prompts.time ? steps : prompts);
  }

 private:
  // Whether all of a sequence's rows could be one block of a kernel that follows chains.
  bool is_short() const {
    constexpr int64_t kMaxBlockRows = 1024;
    return int64_t{gqa_ratio_} * problem_.batching.max_len_q <= kMaxBlockRows;
  }

  // A few rows over more keys go to the steps' kernel at any price, since only that can read a shared prefix once.
  bool is_step() const {
    constexpr int64_t kMaxStepRows = 32;  // A stack holds two such sequences.
    const core::Batching& batching = problem_.batching;
    return int64_t{gqa_ratio_} * batching.max_len_q <= kMaxStepRows && batching.max_len_q < batching.max_len_k;
  }

  bool may_have_sequence_up_to(int32_t queries) const {
    const core::Batching& batching = problem_.batching;
    if (batching.uniform_q()) return false;
    // The test below assumes that every row of q belongs to a sequence. Batch invariance must hold with padding rows
    // too.
    if (!batching.cu_seqlens_q || batching.seqlens_q || problem_.scheduling.batch_invariant) return true;
    return ((batching.batch - int64_t{1}) * batching.max_len_q) + queries >= batching.q_tokens;
  }

  // With `packs_all`, an item takes as many heads as it can.
  Candidate cheapest(Dispatch dispatch, const Typical& typical, bool packs_all = false) const {
    Candidate best;
    const auto consider = [&](const KernelShape& kernel, int32_t heads) {
      const Candidate candidate = priced(kernel, heads, typical);
      if (best.kernel == nullptr || candidate.time < best.time) best = candidate;
    };
    for (const KernelShape& kernel : kernels_) {
      if (kernel.dispatch != dispatch) continue;
      int32_t heads = kernel.heads != 0 ? kernel.heads : largest_divisor(gqa_ratio_, kernel.rows);
      consider(kernel, heads);
      if (kernel.heads != 0) continue;
      if (dispatch == Dispatch::kQueue) {
        // 12 heads leave 4 of 64 rows unused. Three groups of 4 heads fill them all, but pad more queries.
        if (kernel.rows % heads != 0) consider(kernel, std::gcd(gqa_ratio_, kernel.rows));
      } else if (!packs_all && !problem_.scheduling.batch_invariant) {
        while (heads > 1 && int64_t{heads} * typical.len_q > kMinKernelRows) {
          heads = largest_divisor(gqa_ratio_, heads - 1);
          consider(kernel, heads);
        }
      }
    }
    return best;
  }

  Candidate priced(const KernelShape& kernel, int32_t heads, const Typical& typical) const {
    const core::Batching& batching = problem_.batching;
    Candidate candidate{.kernel = &kernel, .heads = heads};
    const int32_t item_queries = kernel.rows / heads * kernel.m_tiles;
    // A step's queries become groups of one block, so that they read each tile together and DRAM supplies it once.
    if (kernel.dispatch == Dispatch::kChains && batching.uniform_q() && is_short() &&
        !problem_.scheduling.batch_invariant) {
      candidate.query_groups = core::ceil_div(typical.len_q, item_queries);
    }
    candidate.value_slices = core::ceil_div(problem_.shape.dim_v, kernel.dim_v);
    candidate.groups = problem_.shape.heads / heads * candidate.query_groups * candidate.value_slices;
    candidate.block_queries = item_queries * candidate.query_groups;
    candidate.clusters = machine_.sms * kernel.ctas_per_sm / kernel.cluster;
    if (kernel.dispatch == Dispatch::kChains) {
      candidate.group_clusters = core::ceil_div(candidate.groups, core::ceil_div(candidate.groups, candidate.clusters));
      candidate.clusters -= candidate.clusters % candidate.group_clusters;
    }
    candidate.costs = costs_of(candidate, core::min(typical.len_q, item_queries), kernel.efficiency);
    if (!typical.is_ragged) {
      const int32_t m_tiles = core::ceil_div(((typical.len_q - 1) % item_queries) + 1, kernel.rows / heads);
      const int32_t idle_in_each_cta = (kernel.m_tiles - m_tiles) / kernel.cluster;
      candidate.last_block_share -= kernel.idle_saving * static_cast<float>(idle_in_each_cta);
    }
    Candidate when_long = candidate;
    choose_splits(candidate, typical);
    if (typical.long_len_k > typical.len_k) {
      choose_splits(when_long, {typical.sequences, typical.len_q, typical.long_len_k, 0, typical.is_ragged});
      candidate.time = std::sqrt(candidate.time * when_long.time);
    }
    return candidate;
  }

  Costs costs_of(const Candidate& candidate, int32_t queries, float efficiency) const {
    constexpr float kSoftmaxFlops = 96;  // a score's softmax takes the time of so many
    constexpr float kDramLatency = 1.0F;
    constexpr float kLoneShare = 0.6F;  // of its SM's rate, which one of several small CTAs reaches alone
    const KernelShape& kernel = *candidate.kernel;
    const core::Shape& shape = problem_.shape;
    const auto real = [](auto number) { return static_cast<float>(number); };

    const int32_t rows = kernel.row_step != 0 ? core::round_up(queries * candidate.heads, kernel.row_step)
                                              : kernel.rows * kernel.m_tiles / kernel.cluster;
    const float flops = real(rows * kernel.tile_keys) * (real(2 * (kernel.dim + kernel.dim_v)) + kSoftmaxFlops);
    const float tile_bytes = real(kernel.tile_keys * (shape.dim + shape.dim_v) * core::element_bytes(problem_.v.dtype));
    const float load_time = core::max(tile_bytes / machine_.sm_bytes, kernel.issue_time);
    const float sm_time = core::max(flops / (machine_.sm_flops * efficiency), load_time);
    const float lone_tile =
        core::max(kernel.ctas_per_sm > 1 ? sm_time / kLoneShare : sm_time, kDramLatency / kernel.tiles_in_flight);
    // A partial is written and read. A queue's items leave the bandwidth for the write, but not the room in L2.
    const bool is_queue = kernel.dispatch == Dispatch::kQueue;
    const float partial_trip = real(Partials::at(nullptr, shape).token_bytes()) / machine_.dram_bytes;
    const int32_t loaders = kernel.pairs_groups && candidate.groups % 2 == 0 ? candidate.groups / 2 : candidate.groups;
    return {.lone_tile = lone_tile,
            .busy_tile = core::max(sm_time * real(kernel.ctas_per_sm), lone_tile),
            .item = kernel.item_time,
            .split_item = 2 *
                          real(core::min(queries * candidate.heads, rows) * Partials::at(nullptr, shape).row_bytes) /
                          machine_.sm_bytes,
            .dram_tile = tile_bytes * real(shape.kv_heads) / machine_.dram_bytes,
            .l2_tile = tile_bytes * real(loaders) / machine_.l2_bytes(),
            .dram_token = real(shape.heads) * real(2 * (shape.dim + shape.dim_v)) / machine_.dram_bytes,
            .partial_token = (is_queue ? 1.0F : 2.0F) * partial_trip,
            .early_partial_token = (is_queue ? 4.0F : 2.0F) * partial_trip};
  }

  // Tries the splits that just fill one to four waves, and two smaller numbers.
  void choose_splits(Candidate& candidate, const Typical& typical) const {
    constexpr int64_t kMaxWaves = 4;
    const int32_t tile_keys = candidate.kernel->tile_keys;
    Tiling tiling{};
    tiling.block_queries = candidate.block_queries;
    const int32_t blocks = tiling.blocks(typical.len_q);
    const auto tiles_of = [&](int32_t block) {
      return whole_task(problem_.rules, tiling, 0, 0, typical.len_q, typical.len_k, block).tiles(tile_keys);
    };
    const int32_t first = tiles_of(0);
    const int32_t last = tiles_of(blocks - 1);
    const int32_t longest = core::max(first, last);
    const auto sequences = static_cast<float>(typical.sequences);
    const float mean_blocks =
        typical.is_ragged
            ? core::max((static_cast<float>(typical.len_q) / static_cast<float>(tiling.block_queries)) + 0.5F, 1.0F)
            : static_cast<float>(blocks);
    const float all_blocks = sequences * mean_blocks;
    const float tiles = all_blocks * (static_cast<float>(first) + static_cast<float>(last)) / 2;
    Costs costs = candidate.costs;
    const float share = 1 - ((1 - candidate.last_block_share) / static_cast<float>(blocks));
    costs.lone_tile *= share;
    costs.busy_tile *= share;
    const auto groups = static_cast<float>(candidate.groups);
    const float tokens = sequences * static_cast<float>(typical.len_q);
    const bool shares_keys = candidate.kernel->dispatch == Dispatch::kQueue;

    const auto consider = [&](int64_t wanted) {
      const int32_t split_tiles =
          core::ceil_div(longest, static_cast<int32_t>(core::clamp<int64_t>(wanted, 1, longest)));
      const int32_t splits = core::ceil_div(longest, split_tiles);
      const auto times = static_cast<float>(splits);
      const int64_t partial_tokens = splits > 1 ? int64_t{typical.sequences} * typical.len_q * splits : 0;
      if (partial_tokens > budget_tokens_) return;
      const auto shortest = static_cast<float>(core::ceil_div(core::min(first, last), splits));
      const float split_share = splits > 1 ? 1.0F : 0.0F;
      // The planner levels the waves of a batch whose lengths differ.
      const bool is_uniform = problem_.batching.uniform() && !problem_.scheduling.batch_invariant;
      const float level_items = is_uniform ? all_blocks * times * groups : 1.0F;
      const float span = core::max(span_of(candidate.costs, 1, static_cast<float>(split_tiles), split_share, 1),
                                   span_of(costs, level_items, shortest, split_share, candidate.clusters));
      const Load load{groups,
                      all_blocks * times,
                      tiles,
                      shares_keys ? sequences * static_cast<float>(longest) : tiles,
                      tokens,
                      split_share * all_blocks * times,
                      static_cast<float>(partial_tokens),
                      span};
      if (const float time = candidate.kernel->start_time + price(costs, load, candidate.clusters);
          time < candidate.time) {
        candidate.time = time;
        candidate.splits = splits;
      }
    };
    consider(1);
    if (!problem_.scheduling.planner_chooses_splits() || !candidate.kernel->can_split) return;
    const int64_t items = int64_t{typical.sequences} * blocks * candidate.groups;
    for (int64_t quarter_waves = 1; quarter_waves <= 4 * kMaxWaves;
         quarter_waves += core::min<int64_t>(quarter_waves, 4)) {
      if (const int64_t wanted = quarter_waves * candidate.clusters / 4 / items; wanted > 1) consider(wanted);
    }
  }

  Route only(const Candidate& candidate) const {
    Route route{};
    route[candidate.kernel->dispatch == Dispatch::kChains ? kSteps : kPrompts] =
        list_of(candidate, 1, core::kMaxTokens);
    return route;
  }

  ListRoute list_of(const Candidate& candidate, int32_t min_len_q, int32_t max_len_q) const {
    const KernelShape& kernel = *candidate.kernel;
    const core::Batching& batching = problem_.batching;
    const core::GqaPacking packing = core::GqaPacking::of(candidate.heads, kernel.rows);
    ListRoute list{.kernel = static_cast<int32_t>(&kernel - kernels_.data()),
                   .dispatch = kernel.dispatch,
                   .min_len_q = min_len_q,
                   .max_len_q = max_len_q,
                   .tiling = {.packing = packing,
                              .block_queries = core::clamp(batching.max_len_q, 1, candidate.block_queries),
                              .tile_keys = kernel.tile_keys,
                              .groups = Divisor(candidate.groups),
                              .groups_per_head_group = Divisor(candidate.query_groups * candidate.value_slices),
                              .groups_per_kv_head = Divisor(candidate.groups / problem_.shape.kv_heads),
                              .query_step = candidate.query_groups > 1 ? packing.queries : 0,
                              .channel_step = candidate.value_slices > 1 ? kernel.dim_v : 0},
                   .costs = candidate.costs,
                   .cluster = kernel.cluster,
                   .ctas_per_sm = kernel.ctas_per_sm,
                   .group_clusters = candidate.group_clusters,
                   .chains = 0,
                   .clusters = candidate.clusters,
                   .splits = splits_of(candidate),
                   .stack_queries = 0,
                   .stack_tile = 0,
                   .hides_draws = false,
                   .ends_light = candidate.last_block_share < 1,
                   .time = candidate.time};
    // A stack must hold a whole block, since its main loop takes the own keys too.
    if (const int32_t stacked = core::min(kernel.stack_rows / candidate.heads, kMaxStackQueries);
        seeks_prefixes(problem_) && candidate.query_groups == 1 && stacked >= core::max(list.tiling.block_queries, 2)) {
      list.stack_queries = stacked;
      list.stack_tile = costs_of(candidate, stacked, kernel.stack_efficiency).busy_tile;
    }

    const int64_t blocks = max_blocks(batching, list.tiling.block_queries);
    const bool is_exact = !needs_plan(problem_) || !problem_.scheduling.planner_chooses_splits();
    const int64_t tasks = is_exact ? blocks * list.splits : blocks + max_split_tasks(machine_.sms);
    // Kernels count items in 32 bits, with room for each cluster's last draw.
    if (tasks > core::kMaxTokens / 2 / candidate.groups) {
      core::fail(HEEDFUL_UNSUPPORTED, is_exact && list.splits > 1 ? "splits" : "q", ": got ", tasks,
                 " blocks of queries and splits for each of ", candidate.groups,
                 " groups of heads, too many for one call; give fewer");
    }
    const int64_t useful_tasks = core::clamp<int64_t>(blocks * list.splits, 1, core::kMaxTokens / 2 / candidate.groups);
    if (kernel.dispatch == Dispatch::kQueue) {
      list.clusters = static_cast<int32_t>(core::min<int64_t>(list.clusters, useful_tasks * candidate.groups));
      const auto waves = static_cast<float>(core::ceil_div<int64_t>(useful_tasks * candidate.groups, list.clusters));
      list.hides_draws = candidate.time - kernel.start_time > kernel.draw_time * waves;
      return list;
    }
    // Stream-K leaves at most two partials for each chain.
    const int64_t affordable =
        is_exact ? useful_tasks
                 : core::min<int64_t>(budget_tokens_ / list.tiling.block_queries, max_split_tasks(machine_.sms)) / 2;
    list.chains = static_cast<int32_t>(
        core::clamp<int64_t>(core::min(useful_tasks, affordable), 1, candidate.clusters / candidate.group_clusters));
    list.clusters = list.chains * list.group_clusters;
    return list;
  }

  int32_t splits_of(const Candidate& candidate) const {
    const core::Batching& batching = problem_.batching;
    const int32_t tile_keys = candidate.kernel->tile_keys;
    if (!problem_.scheduling.planner_chooses_splits()) {
      return needs_plan(problem_) ? max_fixed_splits(problem_.scheduling, batching.max_len_k, tile_keys)
                                  : fixed_splits(problem_, 0, batching.q_tokens, batching.max_len_k, tile_keys);
    }
    if (!needs_plan(problem_) || !candidate.kernel->can_split) return candidate.splits;
    // Splitting pays only if one block could take half of the call's time. `max_len_k` can rule that out; otherwise the
    // planner decides from the real lengths.
    const int32_t tiles = core::ceil_div(batching.max_len_k, tile_keys) + (problem_.rules.sink_tokens != 0 ? 1 : 0);
    return batching.seqlens_k || problem_.scheduling.plans_itself ||
                   static_cast<float>(tiles) * candidate.costs.lone_tile > candidate.time / 2
               ? core::max(tiles, 1)
               : 1;
  }

  const core::Problem& problem_;
  const Machine& machine_;
  std::span<const KernelShape> kernels_;
  int32_t gqa_ratio_;
  int64_t budget_tokens_;
};

bool has_equal_keys(const core::Problem& problem) {
  return !problem.rules.is_local() && problem.rules.right == core::kUnbounded;
}

}  // namespace

Route choose_route(const core::Problem& problem, const Machine& machine, std::span<const KernelShape> kernels) {
  struct Remembered {
    core::Problem problem;
    Machine machine;
    std::vector<KernelShape> kernels;
    Route route;
  };
  // Pricing takes microseconds, and a call asks up to three times. With a dense mask it asks for up to four routes
  // each time, and a model's layers may take two shapes in turn.
  thread_local std::array<Remembered, 8> recent;
  thread_local size_t oldest = 0;
  // The router sees only the fields that are compared.
  const auto fields = [](auto& of) { return std::tie(of.shape, of.batching, of.rules, of.scheduling, of.v.dtype); };
  for (const Remembered& each : recent) {
    if (fields(each.problem) == fields(problem) && each.machine == machine && std::ranges::equal(each.kernels, kernels))
      return each.route;
  }
  Remembered& asked = recent.at(std::exchange(oldest, (oldest + 1) % recent.size()));
  asked.kernels.clear();  // in case the router throws
  fields(asked.problem) = fields(problem);
  asked.machine = machine;
  asked.route = Router(asked.problem, machine, kernels).route();
  asked.kernels.assign(kernels.begin(), kernels.end());
  return asked.route;
}

// The most that the lengths alone can lose is a queue's longest item, or nearly all of the time of chains.
bool pays_to_count_visits(const core::Problem& problem, const Route& route) {
  constexpr float kLeastStake = 80;  // Most masks are even, and then the 12 that planning takes are lost.
  const ListRoute& prompts = route[kPrompts];
  float at_stake = route[kSteps].time;
  if (prompts) {
    const int32_t tiles = core::ceil_div(problem.batching.max_len_k, prompts.tiling.tile_keys);
    at_stake = core::max(at_stake, core::min(static_cast<float>(tiles) * prompts.costs.lone_tile, prompts.time));
  }
  return problem.scheduling.planner_chooses_splits() && at_stake > kLeastStake;
}

int64_t plan_shape(const Route& route) {
  uint64_t hash = 0;
  for (const ListRoute& list : route) {
    const Tiling& tiling = list.tiling;
    for (const int32_t value : {list.max_len_q, tiling.block_queries, tiling.tile_keys, tiling.groups.value(),
                                list.chains, list.clusters, list.splits, list.stack_queries}) {
      hash = (hash + static_cast<uint32_t>(value)) * core::kGoldenRatio;
      hash ^= hash >> 32U;
    }
  }
  return static_cast<int64_t>(hash);
}

bool warps_can_plan(const core::Problem& problem, const Route& route, int32_t sms) {
  constexpr int32_t kMaxKeys = 1 << 24;  // so that all tiles can be counted in 32 bits
  const core::Batching& batching = problem.batching;
  const ListRoute& list = route[kSteps];
  return list && !route[kPrompts] && list.splits > 1 && !problem.scheduling.plans_itself &&
         problem.scheduling.planner_chooses_splits() && batching.uniform_q() && !batching.cu_seqlens_k &&
         !batching.cu_seqlens_new && batching.batch <= kMaxWarpPlanned &&
         batching.q_tokens <= list.tiling.block_queries && batching.max_len_k <= kMaxKeys &&
         int64_t{list.chains + batching.batch} * batching.q_tokens <= partial_tokens(problem, sms);
}

TaskList task_list(const core::Problem& problem, const ListRoute& list, const Task* table) {
  if (table != nullptr) return {list.tiling, table, {}, list.chains, 0};
  if (needs_plan(problem)) {
    const auto min_range = static_cast<int32_t>(list.costs.split_item / list.costs.lone_tile) + 1;
    return {list.tiling, nullptr, {}, list.chains, min_range};
  }
  const int32_t blocks = list.tiling.blocks(problem.batching.q_tokens);
  return {list.tiling,
          nullptr,
          {Divisor(blocks), Divisor(blocks * list.splits), list.splits, has_equal_keys(problem), nullptr},
          list.chains,
          0};
}

Queue uniform_queue(const core::Problem& problem, const ListRoute& list) {
  const Tiling& tiling = list.tiling;
  const int32_t tasks = tiling.blocks(problem.batching.q_tokens) * list.splits;
  const int32_t groups = problem.batching.batch * tiling.groups.value();
  const auto tiles_of = [&](int32_t block) {
    const Task task =
        whole_task(problem.rules, tiling, 0, 0, problem.batching.q_tokens, problem.batching.max_len_k, block);
    return core::ceil_div(task.tiles(tiling.tile_keys), list.splits);
  };
  const int32_t first = tiles_of(0);
  const int32_t last = tiles_of((tasks / list.splits) - 1);
  Load load{};
  load.groups = static_cast<float>(groups * tasks);
  load.tasks = 1;
  load.tiles = (static_cast<float>(first) + static_cast<float>(last)) / 2;
  const bool is_even = has_equal_keys(problem) && (!list.ends_light || tasks == list.splits);
  // Even equal items end sooner if they are drawn, since SMs differ in how fast they can read.
  const bool deals =
      !list.hides_draws && (has_equal_keys(problem) ||
                            pays_to_deal(list.costs, load, static_cast<float>(core::max(first, last)), list.clusters));

  // Under a causal mask the longest item is twice the mean, and ranges are no more even. So a section needs two for
  // each cluster to end level.
  const bool has_ranges = problem.sparsity != nullptr && problem.sparsity->ranges;
  const int32_t section_groups = is_even && !has_ranges ? 1 : core::ceil_div(2 * list.clusters, tasks);
  const ItemOrder order(groups, tasks, core::round_up(section_groups, tiling.groups_per_kv_head.value()));
  if (!deals) return {order, list.clusters, Delivery::kDrawn};
  const bool is_short = has_one_segment(core::ceil_div(problem.batching.max_len_k, tiling.tile_keys), tiling.tile_keys);
  return {order, list.clusters, is_short ? Delivery::kDealtAhead : Delivery::kDealt};
}

}  // namespace heedful::plan
