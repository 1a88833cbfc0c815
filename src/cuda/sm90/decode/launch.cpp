#include "cuda/sm90/decode/launch.hpp"

#include <bit>

#include "core/error.hpp"
#include "plan/key_copy.hpp"

namespace heedful::sm90::decode {
namespace {

const Instance* find_instance(const core::Problem& problem, Variant variant, bool together = false) {
  const int32_t dim = core::max(problem.shape.dim, problem.shape.dim_v);
  for (const Instance& instance :
       problem.q.dtype == core::DType::kBFloat16 ? bfloat16_instances() : float16_instances()) {
    const Config& config = instance.config;
    if (dim <= config.dim && config.fp8_cache == core::is_fp8(problem.k.dtype) && config.variant == variant &&
        config.merges_together == together)
      return &instance;
  }
  return nullptr;
}

const Instance& instance_for(const core::Problem& problem) {
  const Instance* const instance = find_instance(problem, Variant::kGeneral);
  if (instance == nullptr) gpu::refuse_in_sample_build();
  return *instance;
}

// Each new key must lie in the tiles of one item of each column, counted from slot 0, and there must be few.
// An item starts 0.7 us later for it, so beyond a few for each worker a launch is cheaper.
bool can_append(const core::Problem& problem, const plan::DecodeCut& cut) {
  constexpr int32_t kMostNewTokens = 16;
  constexpr int64_t kMostItemsEach = 4;
  const core::Batching& batching = problem.batching;
  const core::MaskRules& rules = problem.rules;
  const bool sees_all_keys = !rules.is_local() && !rules.align_start && !batching.leftpad_k;
  const bool one_block_each = !batching.cu_seqlens_q && batching.q_tokens > 0 &&
                              batching.max_len_q <= cut.packing.queries && cut.decoded.contains(0);
  const bool few_items = int64_t{batching.batch} * cut.columns <= kMostItemsEach * cut.column_workers * cut.stretches;
  return problem.k_new && few_items && !batching.cu_seqlens_new && batching.new_tokens <= kMostNewTokens &&
         sees_all_keys && one_block_each && !plan::reads_key_copy(problem) &&
         gpu::appends_in_runs(core::append_of(problem));
}

// Starting and ending an item takes about 6 us, which only 130 KB of keys can hide. The lengths are on the device, so
// any batch that has items to spare joins those of neighbouring KV heads, with a team for each. Returns log2 of how
// many.
int32_t log_joined_heads(const core::Problem& problem, const Config& config, int32_t workers) {
  const core::Shape& shape = problem.shape;
  if (!problem.scheduling.leaves_splits_open() || shape.group() > config.most_rows()) return 0;
  const int32_t teams =
      config.most_rows() / static_cast<int32_t>(std::bit_ceil<uint32_t>(core::max(shape.group(), kSlabRows)));
  const int64_t items = int64_t{problem.batching.batch} * shape.kv_heads;
  const int64_t nearly_all_workers = workers - (workers / 20);
  // Larger items share out unequal lengths less evenly, so beyond pairs each worker keeps two.
  const auto pays = [&](int32_t heads) { return items / heads >= (heads == 2 ? 1 : 2) * nearly_all_workers; };
  int32_t log = 0;
  for (int32_t heads = 2; heads <= teams && shape.kv_heads % heads == 0 && pays(heads); heads *= 2) ++log;
  return log;
}

// Whether this kernel has the GPU to itself, may share it out at will, and has one block of rows for each KV head.
bool is_lone_step(const core::Problem& problem, const Config& config, plan::DecodedLengths decoded) {
  return problem.scheduling.leaves_splits_open() && decoded.contains(0) &&
         int64_t{problem.shape.group()} * problem.batching.max_len_q <= config.most_rows();
}

// An item with many rows is slow to start and to end. So a short step with workers to spare divides a KV head's heads
// into packs, which all read the same keys from L2.
int32_t count_packs(const core::Problem& problem, int32_t workers) {
  constexpr int32_t kLeastRows = 8;
  constexpr int64_t kMostKeysPerRow = 32;  // of a worker
  const int32_t group = problem.shape.group();
  const int32_t rows = group * problem.batching.max_len_q;
  const int64_t items = int64_t{problem.batching.batch} * problem.shape.kv_heads;
  const auto pays = [&](int32_t packs) {
    return group % packs == 0 && items * packs <= workers &&
           items * packs * problem.batching.max_len_k <= workers * kMostKeysPerRow * (rows / packs);
  };
  int32_t packs = core::max(rows / kLeastRows, 1);
  while (packs > 1 && !pays(packs)) --packs;
  return packs;
}

// One worker takes about 1.3 us for each row to a warp and 17 parts, and meeting to share that out takes twice as long.
// An append then needs a launch too, which only many rows repay.
bool pays_to_merge_together(const core::Problem& problem, const plan::DecodeCut& cut, bool could_append) {
  constexpr int32_t kFewParts = 8;  // fewer take as long
  constexpr int32_t kLeastPartRows = 224;
  constexpr int32_t kManyRows = 32;
  const int32_t parts = cut.stretches / core::max(problem.batching.batch, 1);
  if (!cut.has_two_parts_at_most() || parts < 2) return false;
  if (could_append) return cut.slot_rows >= kManyRows && parts > kFewParts;
  return core::max(cut.slot_rows, kConsumerWarps) * core::max(parts, kFewParts) >= kLeastPartRows;
}

plan::DecodeKernel describe(const core::Problem& problem, const Config& config, int32_t most_heads) {
  constexpr float kSharedPartTiles = 0.25F;
  return {.rows = config.most_rows(),
          .most_heads = core::min(most_heads, config.most_rows()),
          .tile_keys = config.tile_keys(),
          .tile_bytes = 2 * config.tile_keys() * config.row_bytes(),
          .unsplit_tiles = kConsumerWarps,
          .part_channels = problem.shape.dim_v,
          .limits_parts = true,
          .part_tiles = config.merges_together ? kSharedPartTiles : 0.0F};
}

Choice choose_layout(const core::Problem& problem, plan::DecodedLengths decoded, int32_t multiprocessors) {
  const Instance& instance = instance_for(problem);
  const Config& config = instance.config;
  plan::DecodeKernel kernel = describe(problem, config, problem.shape.group());
  Choice choice{&instance, plan::lay_out_decode(problem, kernel, decoded, multiprocessors), 0};
  // Packs, and merging together, take no more.
  choice.workspace_bytes = gpu::bytes_with_counters(choice.layout.parts);

  const bool is_lone = is_lone_step(problem, config, decoded);
  const int32_t pack_heads = problem.shape.group() / (is_lone ? count_packs(problem, multiprocessors) : 1);
  const auto lay_out_packs = [&](const Config& chosen) {
    return plan::lay_out_decode(problem, describe(problem, chosen, pack_heads), decoded, multiprocessors);
  };
  if (pack_heads < problem.shape.group()) choice.layout = lay_out_packs(config);
  const plan::DecodeCut& cut = choice.layout.cut;
  const Instance* const appending = can_append(problem, cut) ? find_instance(problem, Variant::kAppending) : nullptr;
  const Instance* const together = find_instance(problem, Variant::kGeneral, true);
  if (is_lone && together != nullptr && cut.slot_rows <= together->config.most_rows() &&
      pays_to_merge_together(problem, cut, appending != nullptr)) {
    return {together, lay_out_packs(together->config), choice.workspace_bytes};
  }
  if (appending != nullptr) choice.instance = appending;

  kernel.log_kv_heads = log_joined_heads(problem, config, multiprocessors);
  if (kernel.log_kv_heads == 0) return choice;
  // A KV head's rows are adjacent only with lone queries. Other calls have the room too, since a shorter one may join.
  const bool joins = problem.batching.max_len_q <= 1 && appending == nullptr;
  const plan::DecodeLayout joined =
      plan::lay_out_decode(problem, kernel, joins ? decoded : plan::DecodedLengths{0, 1}, multiprocessors);
  choice.workspace_bytes = core::max(choice.workspace_bytes, gpu::bytes_with_counters(joined.parts));
  if (joins) choice.layout = joined;
  return choice;
}

}  // namespace

std::string name_of(const Config& config) {
  constexpr std::array kVariants{"", " appending", " plain step"};
  return core::concat("decode ", core::name_of(config.type), " dim ", config.dim, config.fp8_cache ? " fp8 cache" : "",
                      kVariants.at(static_cast<size_t>(config.variant)),
                      config.merges_together ? " cooperative combine" : "");
}

int32_t most_rows(const core::Problem& problem) { return instance_for(problem).config.most_rows(); }

Choice choose(const core::Problem& problem, plan::DecodedLengths decoded, int32_t multiprocessors) {
  Choice choice = choose_layout(problem, decoded, multiprocessors);
  const Instance* const plain = find_instance(problem, Variant::kPlainStep, choice.instance->config.merges_together);
  if (plain != nullptr && gpu::is_plain_step(problem, choice.layout.cut, plain->config.step_types()))
    choice.instance = plain;
  return choice;
}

void launch(const core::Problem& problem, const Choice& choice, const plan::PlannedSequence* plan, std::byte* workspace,
            gpu::Predecessor predecessor, const core::Execution& execution) {
  const Parameters parameters{gpu::counters_after(choice.layout.parts, workspace),
                              gpu::DecodeCall::of(problem, choice.layout.cut, plan, workspace, predecessor, execution)};
  gpu::launch(choice.instance->kernel, parameters.call.grid(), execution, parameters);
}

}  // namespace heedful::sm90::decode
