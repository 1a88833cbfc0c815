#include "cuda/sm90/decode/launch.hpp"

#include "core/error.hpp"
#include "plan/key_copy.hpp"

namespace heedful::sm90::decode {
namespace {

const Instance* find_instance(const core::Problem& problem, Variant variant) {
  const int32_t dim = core::max(problem.shape.dim, problem.shape.dim_v);
  for (const Instance& instance :
       problem.q.dtype == core::DType::kBFloat16 ? bfloat16_instances() : float16_instances()) {
    const Config& config = instance.config;
    if (dim <= config.dim && config.fp8_cache == core::is_fp8(problem.k.dtype) && config.variant == variant)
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

}  // namespace

std::string name_of(const Config& config) {
  return core::concat("decode ", core::name_of(config.type), " dim ", config.dim, config.fp8_cache ? " fp8 cache" : "");
}

int32_t most_rows(const core::Problem& problem) { return instance_for(problem).config.most_rows(); }

Choice choose(const core::Problem& problem, plan::DecodedLengths decoded, int32_t multiprocessors) {
  const Instance& instance = instance_for(problem);
  const Config& config = instance.config;
  const plan::DecodeKernel kernel{.rows = config.most_rows(),
                                  .most_heads = config.most_rows(),
                                  .tile_keys = config.tile_keys(),
                                  .tile_bytes = 2 * config.tile_keys() * config.row_bytes(),
                                  .unsplit_tiles = kConsumerWarps,
                                  .part_channels = problem.shape.dim_v,
                                  .one_worker_merges = true};
  const plan::DecodeLayout layout = plan::lay_out_decode(problem, kernel, decoded, multiprocessors);
  const Instance* const appending =
      can_append(problem, layout.cut) ? find_instance(problem, Variant::kAppending) : nullptr;
  return {appending != nullptr ? appending : &instance, layout, gpu::bytes_with_counters(layout.parts)};
}

void launch(const core::Problem& problem, const Choice& choice, const plan::PlannedSequence* plan, std::byte* workspace,
            gpu::Predecessor predecessor, const core::Execution& execution) {
  const Parameters parameters{gpu::counters_after(choice.layout.parts, workspace),
                              gpu::DecodeCall::of(problem, choice.layout.cut, plan, workspace, predecessor, execution)};
  const Instance* const plain = find_instance(problem, Variant::kPlainStep);
  const bool is_plain = plain != nullptr && gpu::is_plain_step(parameters.call, plain->config.step_types());
  gpu::launch((is_plain ? plain : choice.instance)->kernel, parameters.call.grid(), execution, parameters);
}

}  // namespace heedful::sm90::decode
