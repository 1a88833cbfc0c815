#include "cuda/sm90/prefill/launch.hpp"

#include <numeric>

#include "core/error.hpp"
#include "core/softmax_state.hpp"
#include "cuda/layout.hpp"
#include "plan/key_copy.hpp"

namespace heedful::sm90::prefill {
namespace {

// The copy engine writes whole periods of the swizzle, which are eight rows.
constexpr int32_t kLeastBoxKeys = 8;

// With the scales of Q and K, where those are numbers.
float folded_scale(const core::Problem& problem) {
  return problem.scoring.scale * problem.scales.q.number * problem.scales.k.number;
}

bool stores_in_chunks(const core::Problem& problem, core::DType type) {
  return problem.out.dtype == type && gpu::has_aligned_rows(problem.out) &&
         problem.shape.dim_v % gpu::kRunChannels == 0;
}

bool needs_general(const core::Problem& problem) {
  const core::Scoring& scoring = problem.scoring;
  return core::changes_scores(scoring) || scoring.mask || scoring.tree_mask || problem.rules.sink_tokens != 0 ||
         problem.scales.q.table || problem.scales.k.table || !core::can_be_softmax_unit(folded_scale(problem)) ||
         !stores_in_chunks(problem, problem.q.dtype);
}

bool has_equal_items(const core::Problem& problem) {
  const core::MaskRules& rules = problem.rules;
  return problem.batching.uniform() && rules.left == core::kUnbounded && rules.right == core::kUnbounded &&
         rules.chunk == 0;
}

int32_t box_keys(const core::Batching& batching, const Config& config, int32_t cluster) {
  return std::gcd(config.tile_keys / cluster, batching.page_size);
}

bool can_run(const Config& config, const core::Problem& problem, bool general) {
  // Only the widest instance shares out the channels of V.
  const int32_t most_dim_v = config.dim == 512 ? config.dim : config.dim_v;
  return problem.shape.dim <= config.dim && problem.shape.dim_v <= most_dim_v && (config.general || !general) &&
         box_keys(problem.batching, config, 1) % kLeastBoxKeys == 0;
}

// The most heads of one KV head that fill a slab well. They then share each load of K and V, and a causal item spans
// fewer queries, so less of its last tile is hidden.
core::RowPacking pack_heads(int32_t group) {
  for (int32_t heads = core::min(group, kSlabRows);; --heads) {
    if (group % heads == 0 && kSlabRows % heads == 0) return core::RowPacking::of(heads, kSlabRows);
  }
}

Choice cut_items(const Instance& instance, const core::Problem& problem, int32_t multiprocessors) {
  const Config& config = instance.config;
  const core::RowPacking packing = pack_heads(problem.shape.group());
  const int32_t value_parts = core::ceil_div(problem.shape.dim_v, config.dim_v);
  const bool pairs = multiprocessors > 1 && has_equal_items(problem) && problem.batching.max_len_k >= 4096;
  const int32_t cluster = pairs ? 2 : 1;
  const plan::PrefillCut cut{problem.shape.heads / packing.heads * value_parts,
                             cluster * config.consumers * packing.queries};
  return {&instance, packing, cut, cluster, value_parts};
}

// Exact for a uniform batch.
int64_t most_items(const core::Batching& batching, plan::PrefillCut cut) {
  const int64_t blocks = core::ceil_div(batching.q_tokens, cut.queries);
  return cut.columns * (batching.cu_seqlens_q ? blocks + batching.batch : blocks * batching.batch);
}

}  // namespace

std::string name_of(const Config& config) {
  return core::concat("prefill ", core::name_of(config.type), " dim ", config.dim, "/", config.dim_v, " tile ",
                      config.consumers * kSlabRows, "x", config.tile_keys, config.general ? " general" : "");
}

std::optional<Choice> choose(const core::Problem& problem, int32_t multiprocessors) {
  if (core::is_fp8(problem.k.dtype)) return {};
  const core::HeadTensor keys = plan::reads_key_copy(problem) ? plan::key_copy(problem, nullptr) : problem.k;
  if (!has_row_map(problem.q) || !has_row_map(keys) || !has_row_map(problem.v)) return {};
  const bool general = needs_general(problem);
  for (const Instance& instance :
       problem.q.dtype == core::DType::kBFloat16 ? bfloat16_instances() : float16_instances()) {
    if (!can_run(instance.config, problem, general)) continue;
    const Choice choice = cut_items(instance, problem, multiprocessors);
    // Items are counted in 32 bits, with room for each worker's last draw.
    if (most_items(problem.batching, choice.cut) > core::kMaxTokens / 2) return {};
    return choice;
  }
  return {};
}

void launch(const core::Problem& problem, const Choice& choice, int32_t multiprocessors, const plan::PrefillPlan* plan,
            void* counter, const core::Execution& execution) {
  const Config& config = choice.instance->config;
  const core::Shape& shape = problem.shape;
  const auto items = static_cast<int32_t>(most_items(problem.batching, choice.cut));
  const int32_t workers = core::min(multiprocessors / choice.cluster, items);
  const bool draws = !has_equal_items(problem) && items > workers;
  const BoxShape key_box{1, box_keys(problem.batching, config, choice.cluster)};
  Parameters parameters{
      .q_map = make_row_map(problem.q, shape.heads, shape.dim, {choice.packing.heads, choice.packing.queries}, counter),
      .k_map = make_row_map(problem.k, shape.kv_heads, shape.dim, key_box, counter),
      .v_map = make_row_map(problem.v, shape.kv_heads, shape.dim_v, key_box, counter),
      .packing = choice.packing,
      .cut = choice.cut,
      .order = {choice.cut.columns / shape.kv_heads, has_equal_items(problem) ? 1 : 2 * workers},
      .cluster = choice.cluster,
      .items = items,
      .value_parts = choice.value_parts,
      .output_in_chunks = stores_in_chunks(problem, config.type),
      .rotary_in_runs = gpu::turns_in_runs(problem.rotary),
      .plan = plan,
      .counter = draws ? static_cast<gpu::SharedCounter*>(counter) : nullptr,
      .errors = execution.errors,
      .problem = problem,
  };
  if (!config.general) parameters.problem.scoring.scale = folded_scale(problem);
  const gpu::Grid grid{static_cast<uint32_t>(workers * choice.cluster), static_cast<uint32_t>(choice.cluster)};
  gpu::launch(choice.instance->kernel, grid, execution, parameters);
}

}  // namespace heedful::sm90::prefill
