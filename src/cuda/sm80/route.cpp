#include "cuda/sm80/route.hpp"

#include "cuda/common/gpu_backend.hpp"

namespace heedful::sm80 {
namespace {

// A sequence with up to this many rows per KV head is a decode step, whose keys may always be split. Others are
// prompts.
constexpr int32_t kMaxDecodedRows = 32;
constexpr int32_t kSmallBlockRows = kWarps * kMTileRows;  // a prefill block with one M tile per warp

// The prefill role writes a partial straight from its registers, padded channels included.
plan::DecodeKernel describe(const core::Problem& problem, const Config& config) {
  return {.rows = config.rows(),
          .max_heads = config.rows(),
          .tile_keys = config.tile_keys(),
          .tile_bytes = config.tile_bytes(),
          .unsplit_tiles = 4,
          .partial_channels = config.role == Role::kPrefill ? config.dim : problem.shape.dim_v,
          .limits_splits = !lists_partials(config.role)};
}

int64_t all_rows(const core::Problem& problem) {
  return int64_t{problem.q.outers} * problem.q.tokens * problem.shape.heads;
}

// Returns whether this call, or one with fewer queries, may use split-KV for its prompts.
bool may_split_prompts(const core::Problem& problem) {
  constexpr int32_t kMinKeys = 2048;
  return problem.scheduling.planner_chooses_splits() && problem.batching.max_len_k >= kMinKeys;
}

// Prompts use split-KV where whole blocks would leave half of the GPU idle for long.
bool splits_prompts(const core::Problem& problem, int32_t sms) {
  const core::Batching& batching = problem.batching;
  const bool is_long = !problem.rules.is_local() && batching.max_len_k >= int64_t{4} * batching.max_len_q;
  const bool would_idle = all_rows(problem) <= int64_t{sms} * kSmallBlockRows;
  return may_split_prompts(problem) && is_long && would_idle;
}

// Two M tiles per warp share each load from shared memory. But too few such blocks would leave SMs idle, and their
// partials take longer to combine.
int32_t max_prompt_m_tiles(const core::Problem& problem, int32_t sms) {
  constexpr int32_t kMinSplitKeys = 4096;
  if (problem.scheduling.batch_invariant) return 2;
  if (int64_t{problem.shape.gqa_ratio()} * problem.batching.max_len_q <= kSmallBlockRows) return 1;
  if (splits_prompts(problem, sms) && problem.batching.max_len_k >= kMinSplitKeys) return 2;
  return all_rows(problem) < int64_t{sms} * kMaxCtas * 2 * kSmallBlockRows ? 1 : 2;
}

// Returns the CTAs per SM. One CTA with two stages fills the bandwidth; a second pays only where it hides the ends of
// items, and would otherwise just double the partials.
int32_t decode_ctas(const core::Problem& problem, const Fit& fit, int32_t sms) {
  const bool few_items = !problem.q_latent && int64_t{problem.batching.batch} * problem.shape.heads <=
                                                  int64_t{sms} * core::min(problem.shape.gqa_ratio(), kMTileRows);
  return problem.scheduling.sm_margin != 0 || (few_items && fit.stages > 1) ? 1 : fit.ctas;
}

Choice without_split_kv(const core::Problem& problem, const Fit& fit, plan::DecodedLengths lengths, int32_t sms) {
  // CTAs spread over all SMs, so only launching fewer of them leaves some SMs free.
  const int32_t ctas = problem.scheduling.sm_margin != 0 ? sms : core::kMaxTokens;
  const plan::DecodeSchedule schedule =
      plan::schedule_whole_blocks(problem, describe(problem, fit.instance->config), lengths, ctas);
  // The order counts the blocks of all sequences, and each sequence must fill a section, so this scales by the batch.
  const int64_t blocks_per_section = int64_t{2} * fit.ctas * sms * problem.batching.batch;
  const bool blocks_cost_the_same = problem.rules.right == core::kUnbounded && problem.batching.uniform();
  return {fit,
          {schedule, {}},
          {schedule.head_groups_per_kv_head,
           blocks_cost_the_same ? 1 : static_cast<int32_t>(core::min<int64_t>(blocks_per_section, 1 << 20))}};
}

Choice with_split_kv(const core::Problem& problem, const Fit& fit, plan::DecodedLengths lengths, int32_t sms) {
  const int32_t ctas = sms * decode_ctas(problem, fit, sms);
  const plan::DecodeLayout layout =
      plan::lay_out_decode(problem, describe(problem, fit.instance->config), lengths, ctas);
  Choice choice{fit, layout, {layout.schedule.head_groups_per_kv_head, 1}};
  const Instance* const plain = fit.plain_step;
  if (plain != nullptr && gpu::is_plain_step(problem, layout.schedule, plain->config.step_types()))
    choice.instance = plain;
  return choice;
}

// Returns whether the choice of kernel for a call's steps may depend on how many queries they have.
bool may_choose_by_len_q(const core::Problem& problem) {
  return problem.batching.uniform_q() && problem.scheduling.planner_chooses_splits();
}

// Estimates what one key costs a step, in reads of it from L2. The prefill role computes 32 rows in the time of one
// read. A second block of queries reads the key from DRAM again.
int32_t key_cost(const core::Problem& problem, const Choice& choice) {
  constexpr int64_t kCachedKeys = 1 << 16;
  const plan::DecodeSchedule& schedule = choice.layout.schedule;
  const core::Batching& batching = problem.batching;
  const bool outgrows_l2 =
      int64_t{batching.batch} * problem.shape.kv_heads >= kCachedKeys / core::max(batching.max_len_k, 1);
  const bool reads_again = outgrows_l2 && may_choose_by_len_q(problem) &&
                           core::min(batching.max_len_q, schedule.decoded.max_len_q) > schedule.packing.queries;
  const int32_t each = choice.role() == Role::kPrefill ? choice.instance->config.rows() / kMaxDecodedRows : 1;
  return schedule.head_groups_per_kv_head * each * (reads_again ? 4 : 1);
}

// Chooses split-KV instances and sizes the workspace for their partials. It reserves room even if this call has no
// splits, since a shorter call may have some, in another instance.
class Splitter {
 public:
  Splitter(const core::Problem& problem, const Selector& selector, int32_t sms)
      : problem_(problem), selector_(selector), sms_(sms) {}

  size_t partials_bytes() const { return partials_bytes_; }

  void reserve_prefill_partials(int32_t max_queries) {
    for (const Instance& instance : selector_.narrowest(Role::kPrefill)) {
      if (const Fit fit = selector_.fit(instance); fit.ctas > 0) reserve_partials(fit, max_queries);
    }
  }

  // Chooses the instance for the sequences with up to `max_queries` queries.
  Choice choose_steps(int32_t max_queries) {
    const int32_t gqa_ratio = problem_.shape.gqa_ratio();
    const int64_t rows = int64_t{gqa_ratio} * (problem_.scheduling.batch_invariant ? 1 : problem_.batching.max_len_q);
    const auto with_m_tiles = [&](int32_t m_tiles) {
      const std::optional<Fit> fit = selector_.find(problem_.q_latent ? Role::kLatent : Role::kDecode, m_tiles);
      if (!fit) gpu::refuse_in_sample_build();
      return reserve_partials(*fit, max_queries);
    };
    const Choice few_rows = with_m_tiles(1);
    if (rows <= kMTileRows) return few_rows;
    const Choice usual = with_m_tiles(2);
    const bool may_be_costly = usual.layout.schedule.head_groups_per_kv_head > kSmallBlockRows / kMaxDecodedRows ||
                               may_choose_by_len_q(problem_);
    if (problem_.q_latent || !may_be_costly) return usual;
    reserve_prefill_partials(max_queries);
    const std::optional<Fit> prefill = selector_.find(Role::kPrefill, gqa_ratio <= kSmallBlockRows ? 1 : 2);
    if (!prefill) return usual;
    const Choice as_prefill = reserve_partials(*prefill, max_queries);
    return key_cost(problem_, as_prefill) < key_cost(problem_, usual) ? as_prefill : usual;
  }

 private:
  Choice reserve_partials(const Fit& fit, int32_t max_queries) {
    const Choice choice = with_split_kv(problem_, fit, {0, max_queries}, sms_);
    const plan::PartialSpace& partials = choice.layout.partials;
    partials_bytes_ = core::max(partials_bytes_, lists_partials(fit.role()) ? gpu::PartialList::bytes_with(partials)
                                                                            : gpu::bytes_with_counters(partials));
    return choice;
  }

  const core::Problem& problem_;
  const Selector& selector_;
  int32_t sms_;
  size_t partials_bytes_ = 0;
};

}  // namespace

Route route(const core::Problem& problem, std::span<const Instance> instances, int32_t device) {
  const core::Batching& batching = problem.batching;
  const int32_t sms = gpu::check_support(problem, device);
  const Selector selector(problem, instances, device);
  Splitter splitter(problem, selector, sms);
  const int32_t few_queries = core::max(kMaxDecodedRows / problem.shape.gqa_ratio(), 1);
  std::optional<Fit> prefill;
  if (!problem.q_latent && !gpu::must_split(problem.scheduling) && batching.max_len_q > few_queries) {
    prefill = selector.find(Role::kPrefill, max_prompt_m_tiles(problem, sms));
    if (may_split_prompts(problem)) splitter.reserve_prefill_partials(core::kMaxTokens);
  }

  Route result;
  const Choice steps = splitter.choose_steps(prefill ? few_queries : core::kMaxTokens);
  if (!prefill || !batching.uniform_q()) result.steps = steps;
  if (prefill) {
    const plan::DecodedLengths lengths{result.steps ? few_queries + 1 : 0, core::kMaxTokens};
    const auto schedule_prompts = splits_prompts(problem, sms) ? with_split_kv : without_split_kv;
    result.prompts = schedule_prompts(problem, *prefill, lengths, sms);
  }
  result.partials_offset = gpu::key_copy_bytes(problem);
  result.workspace_bytes = gpu::kLineAlignment + result.partials_offset + splitter.partials_bytes();
  return result;
}

}  // namespace heedful::sm80
