#include "cuda/sm90/decode/launch.hpp"

#include <bit>

#include "core/error.hpp"
#include "plan/key_copy.hpp"

namespace heedful::sm90::decode {
namespace {

const Instance* find_instance(const core::Problem& problem, Variant variant, bool cooperative = false) {
  const int32_t dim = core::max(problem.shape.dim, problem.shape.dim_v);
  for (const Instance& instance :
       problem.q.dtype == core::DType::kBFloat16 ? bfloat16_instances() : float16_instances()) {
    const Config& config = instance.config;
    if (dim <= config.dim && config.fp8_cache == core::is_fp8(problem.k.dtype) && config.variant == variant &&
        config.cooperative_combine == cooperative)
      return &instance;
  }
  return nullptr;
}

const Instance& instance_for(const core::Problem& problem) {
  const Instance* const instance = find_instance(problem, Variant::kGeneral);
  if (instance == nullptr) gpu::refuse_in_sample_build();
  return *instance;
}

// Whether the decode kernel can append the new keys itself. They must be few, and each must lie in the tiles, counted
// from slot 0, of one item of each head group. Appending delays an item by 0.7 us, so with more than a few items per
// CTA a separate launch is cheaper.
bool can_append(const core::Problem& problem, const plan::DecodeSchedule& schedule) {
  constexpr int32_t kMaxNewTokens = 16;
  constexpr int64_t kMaxItemsEach = 4;
  const core::Batching& batching = problem.batching;
  const core::MaskRules& rules = problem.rules;
  const bool sees_all_keys = !rules.is_local() && !rules.align_start && !batching.leftpad_k;
  const bool one_block_each = !batching.cu_seqlens_q && batching.q_tokens > 0 &&
                              batching.max_len_q <= schedule.packing.queries && schedule.decoded.contains(0);
  const bool few_items =
      int64_t{batching.batch} * schedule.head_groups <= kMaxItemsEach * schedule.head_group_ctas * schedule.ranges;
  return problem.k_new && few_items && !batching.cu_seqlens_new && batching.new_tokens <= kMaxNewTokens &&
         sees_all_keys && one_block_each && !plan::reads_key_copy(problem) &&
         gpu::can_vectorize_append(core::append_of(problem));
}

// Returns log2 of the number of neighbouring KV heads that one item joins, each with its own team of warps (teams.cuh).
// An item's prologue and epilogue take about 6 us, which only 130 KB of keys can hide. The host cannot see the lengths,
// so every batch that has items to spare joins heads.
int32_t log_joined_heads(const core::Problem& problem, const Config& config, int32_t ctas) {
  const core::Shape& shape = problem.shape;
  if (!problem.scheduling.planner_chooses_splits() || shape.gqa_ratio() > config.max_rows()) return 0;
  const int32_t teams =
      config.max_rows() / static_cast<int32_t>(std::bit_ceil<uint32_t>(core::max(shape.gqa_ratio(), kMTileRows)));
  const int64_t items = int64_t{problem.batching.batch} * shape.kv_heads;
  const int64_t nearly_all_ctas = ctas - (ctas / 20);
  // Larger items balance unequal lengths less well, so joining more than two heads must leave each CTA two items.
  const auto pays = [&](int32_t heads) { return items / heads >= (heads == 2 ? 1 : 2) * nearly_all_ctas; };
  int32_t log = 0;
  for (int32_t heads = 2; heads <= teams && shape.kv_heads % heads == 0 && pays(heads); heads *= 2) ++log;
  return log;
}

// Whether this is the call's only attention kernel, may choose its own splits, and has one block for each KV head.
bool is_lone_step(const core::Problem& problem, const Config& config, plan::DecodedLengths decoded) {
  return problem.scheduling.planner_chooses_splits() && decoded.contains(0) &&
         int64_t{problem.shape.gqa_ratio()} * problem.batching.max_len_q <= config.max_rows();
}

// Returns the number of head groups per KV head. An item with many rows has a slow prologue and epilogue, so a short
// step with CTAs to spare uses several head groups, which all read the same keys from L2.
int32_t count_head_groups(const core::Problem& problem, int32_t ctas) {
  constexpr int32_t kMinRows = 8;
  constexpr int64_t kMaxCtaKeysPerRow = 32;
  const int32_t gqa_ratio = problem.shape.gqa_ratio();
  const int32_t rows = gqa_ratio * problem.batching.max_len_q;
  const int64_t items = int64_t{problem.batching.batch} * problem.shape.kv_heads;
  const auto pays = [&](int32_t head_groups) {
    return gqa_ratio % head_groups == 0 && items * head_groups <= ctas &&
           items * head_groups * problem.batching.max_len_k <= ctas * kMaxCtaKeysPerRow * (rows / head_groups);
  };
  int32_t head_groups = core::max(rows / kMinRows, 1);
  while (head_groups > 1 && !pays(head_groups)) --head_groups;
  return head_groups;
}

// One CTA combines 17 partials in about 1.3 us for each row that a warp has, and the synchronisation of a cooperative
// combine takes twice as long. A cooperative kernel also needs a separate launch to append, which only many rows repay.
bool pays_to_combine_cooperatively(const core::Problem& problem, const plan::DecodeSchedule& schedule,
                                   bool could_append) {
  constexpr int32_t kFewSplits = 8;  // fewer splits take just as long to combine
  constexpr int32_t kMinSplitRows = 224;
  constexpr int32_t kManyRows = 32;
  const int32_t splits = schedule.ranges / core::max(problem.batching.batch, 1);
  if (!schedule.has_at_most_two_splits() || splits < 2) return false;
  if (could_append) return schedule.partial_rows >= kManyRows && splits > kFewSplits;
  return core::max(schedule.partial_rows, kConsumerWarps) * core::max(splits, kFewSplits) >= kMinSplitRows;
}

plan::DecodeKernel describe(const core::Problem& problem, const Config& config, int32_t max_heads) {
  constexpr float kCooperativePartialTiles = 0.25F;
  return {.rows = config.max_rows(),
          .max_heads = core::min(max_heads, config.max_rows()),
          .tile_keys = config.tile_keys(),
          .tile_bytes = 2 * config.tile_keys() * config.row_bytes(),
          .unsplit_tiles = kConsumerWarps,
          .partial_channels = problem.shape.dim_v,
          .limits_splits = true,
          .partial_tiles = config.cooperative_combine ? kCooperativePartialTiles : 0.0F};
}

Choice choose_layout(const core::Problem& problem, plan::DecodedLengths decoded, int32_t sms) {
  const Instance& instance = instance_for(problem);
  const Config& config = instance.config;
  plan::DecodeKernel kernel = describe(problem, config, problem.shape.gqa_ratio());
  Choice choice{&instance, plan::lay_out_decode(problem, kernel, decoded, sms), 0};
  // Neither smaller head groups nor a cooperative combine need more workspace.
  choice.workspace_bytes = gpu::bytes_with_counters(choice.layout.partials);

  const bool is_lone = is_lone_step(problem, config, decoded);
  const int32_t group_heads = problem.shape.gqa_ratio() / (is_lone ? count_head_groups(problem, sms) : 1);
  const auto lay_out_head_groups = [&](const Config& chosen) {
    return plan::lay_out_decode(problem, describe(problem, chosen, group_heads), decoded, sms);
  };
  if (group_heads < problem.shape.gqa_ratio()) choice.layout = lay_out_head_groups(config);
  const plan::DecodeSchedule& schedule = choice.layout.schedule;
  const Instance* const appending =
      can_append(problem, schedule) ? find_instance(problem, Variant::kAppending) : nullptr;
  const Instance* const cooperative = find_instance(problem, Variant::kGeneral, true);
  if (is_lone && cooperative != nullptr && schedule.partial_rows <= cooperative->config.max_rows() &&
      pays_to_combine_cooperatively(problem, schedule, appending != nullptr)) {
    return {cooperative, lay_out_head_groups(cooperative->config), choice.workspace_bytes};
  }
  if (appending != nullptr) choice.instance = appending;

  kernel.log_kv_heads = log_joined_heads(problem, config, sms);
  if (kernel.log_kv_heads == 0) return choice;
  // Joining needs one query per sequence, since only then are a KV head's rows adjacent. Other calls reserve the
  // workspace too, since a shorter call may join.
  const bool joins = problem.batching.max_len_q <= 1 && appending == nullptr;
  const plan::DecodeLayout joined =
      plan::lay_out_decode(problem, kernel, joins ? decoded : plan::DecodedLengths{0, 1}, sms);
  choice.workspace_bytes = core::max(choice.workspace_bytes, gpu::bytes_with_counters(joined.partials));
  if (joins) choice.layout = joined;
  return choice;
}

}  // namespace

std::string name_of(const Config& config) {
  constexpr std::array kVariants{"", " appending", " plain step"};
  return core::concat("decode ", core::name_of(config.type), " dim ", config.dim, config.fp8_cache ? " fp8 cache" : "",
                      kVariants.at(static_cast<size_t>(config.variant)),
                      config.cooperative_combine ? " cooperative combine" : "");
}

int32_t max_rows(const core::Problem& problem) { return instance_for(problem).config.max_rows(); }

Choice choose(const core::Problem& problem, plan::DecodedLengths decoded, int32_t sms) {
  Choice choice = choose_layout(problem, decoded, sms);
  const Instance* const plain =
      find_instance(problem, Variant::kPlainStep, choice.instance->config.cooperative_combine);
  if (plain != nullptr && gpu::is_plain_step(problem, choice.layout.schedule, plain->config.step_types()))
    choice.instance = plain;
  return choice;
}

void launch(const core::Problem& problem, const Choice& choice, const plan::PlannedSequence* plan, std::byte* workspace,
            gpu::Predecessor predecessor, const core::Execution& execution) {
  const Parameters parameters{
      gpu::counters_after(choice.layout.partials, workspace),
      gpu::DecodeCall::of(problem, choice.layout.schedule, plan, workspace, predecessor, execution)};
  gpu::launch(choice.instance->kernel, parameters.call.grid(), execution, parameters);
}

}  // namespace heedful::sm90::decode
