#include "cuda/sm90/prefill/launch.hpp"

#include <algorithm>
#include <numeric>

#include "core/error.hpp"
#include "core/lookups.hpp"
#include "cuda/common/gpu_backend.hpp"
#include "cuda/layout.hpp"
#include "cuda/sm90/prefill/value_copy.hpp"
#include "plan/prefill_splits.hpp"
#include "plan/segments.hpp"

namespace heedful::sm90::prefill {
namespace {

std::span<const Instance> instances_for(const core::Problem& problem) {
  return core::usual_output(problem.q.dtype) == core::DType::kBFloat16 ? bfloat16_instances() : float16_instances();
}

// E5M2 queries are too rare to be worth their own kernels.
bool takes_inputs(const Config& config, const core::Problem& problem) {
  switch (config.inputs) {
    case Inputs::k16Bit: return !core::is_fp8(problem.k.dtype);
    case Inputs::kFp8Cache: return core::is_fp8(problem.k.dtype) && !core::is_fp8(problem.q.dtype);
    case Inputs::kE4M3: return problem.q.dtype == core::DType::kE4M3;
    case Inputs::kE4M3Keys: return value_copy_bytes(problem) != 0;
  }
  return false;
}

bool stores_in_chunks(const core::Problem& problem) {
  const core::HeadTensor& out = problem.out;
  return out.dtype == core::usual_output(problem.q.dtype) && gpu::has_output_in_chunks(problem) && has_tensor_map(out);
}

bool has_equal_items(const core::Problem& problem) {
  return problem.batching.uniform() && !problem.rules.is_local() && problem.rules.right == core::kUnbounded;
}

int32_t box_keys(const core::Batching& batching, const Config& config, int32_t cluster) {
  return std::gcd(config.tile_keys / cluster, batching.page_size);
}

bool must_gather(const core::Problem& problem, const Config& config) {
  return !loads_by_tma(problem, box_keys(problem.batching, config, 1));
}

bool fits(const Config& config, const core::Shape& shape) {
  return shape.dim <= config.dim && shape.dim_v <= (config.dim >= 256 ? config.dim : config.dim_v);
}

// Packs the most heads of one KV head that fill an M tile exactly. They then share each load of K and V, and a causal
// item spans fewer queries, so less of its last tile is masked.
core::GqaPacking pack_gqa(int32_t gqa_ratio) {
  return core::GqaPacking::of(std::gcd(gqa_ratio, kMTileRows), kMTileRows);
}

// A cluster's item is twice as large, so it may end in an M tile with no queries, and its causal diagonal is longer.
bool wastes_little(const core::Problem& problem, const Config& config, int32_t cluster_queries) {
  constexpr int32_t kLongTokens = 4096;
  const core::Batching& batching = problem.batching;
  const int32_t tokens = core::min(batching.max_len_q, batching.max_len_k);
  if (has_equal_items(problem)) {
    const bool pads_no_more = core::ceil_div(batching.q_tokens, cluster_queries / 2) % 2 == 0;
    return tokens >= (pads_no_more ? kLongTokens / 4 : kLongTokens);
  }
  const bool has_short_diagonal = !problem.rules.is_local() && tokens >= 16 * cluster_queries;
  return tokens >= kLongTokens && (cluster_queries <= config.tile_keys || has_short_diagonal);
}

// Multicast in a cluster of two halves the reads of L2, which saves power and so gains 1 to 3% where there are many
// items. It also halves the boxes that each CTA issues, without which TMA cannot keep up with pages of 16 tokens.
bool pays_to_multicast(const core::Problem& problem, const Config& config, core::GqaPacking packing, int32_t sms) {
  const core::Batching& batching = problem.batching;
  const int32_t cluster_queries = 2 * config.consumers * packing.queries;
  if (config.converts_values() || !loads_by_tma(problem, box_keys(batching, config, 2)) ||
      problem.scheduling.batch_invariant || sms % 2 != 0) {
    return false;
  }
  if (batching.page_size != 0) return batching.max_len_q >= 2 * cluster_queries;
  const int64_t items =
      int64_t{batching.batch} * (problem.shape.heads / packing.heads) * (batching.q_tokens / cluster_queries);
  return batching.uniform() && items >= int64_t{2} * sms && wastes_little(problem, config, cluster_queries);
}

Choice tile_call(const Instance& instance, const core::Problem& problem, int32_t sms) {
  const Config& config = instance.config;
  const core::GqaPacking packing = pack_gqa(problem.shape.gqa_ratio());
  const int32_t value_slices = core::ceil_div(problem.shape.dim_v, config.dim_v);
  const int32_t cluster = pays_to_multicast(problem, config, packing, sms) ? 2 : 1;
  const plan::PrefillTiling tiling{problem.shape.heads / packing.heads * value_slices,
                                   cluster * config.consumers * packing.queries};
  return {&instance, packing, tiling, cluster, value_slices, must_gather(problem, config)};
}

// This bound is exact for a uniform batch.
int64_t max_items(const core::Batching& batching, plan::PrefillTiling tiling) {
  const int64_t blocks = tiling.blocks(batching.q_tokens);
  return tiling.head_groups * (batching.cu_seqlens_q ? blocks + batching.batch : blocks * batching.batch);
}

// Only a call with too few queries to fill the GPU is split. If its lengths are on the device, the plan picks the
// splits.
void choose_splits(const core::Problem& problem, Choice& choice, int32_t sms) {
  const core::Batching& batching = problem.batching;
  const int32_t clusters = sms / choice.cluster;
  const int64_t min_items =
      choice.tiling.head_groups *
      core::ceil_div<int64_t>(int64_t{problem.q.outers} * batching.q_tokens, choice.tiling.queries);
  if (!plan::may_split_keys(problem) || min_items == 0 || min_items >= clusters) return;
  if (batching.uniform()) {
    const int32_t keys = core::sequence_keys(problem.rules, batching.q_tokens, batching.max_len_k).window.size();
    choice.splits = plan::count_splits(keys, keys * max_items(batching, choice.tiling), clusters);
    if (choice.splits == 1) return;
  }
  choice.max_partials = plan::kMaxSplitRounds * clusters;
}

// An item of two M tiles takes five sixths of the time of one of three. So a third consumer loses where the sequences,
// or the last wave of items, would leave it idle.
Choice choose_consumers(const core::Problem& problem, const Choice& usual, int32_t sms) {
  const Config& config = usual.instance->config;
  if (config.consumers == 2 || problem.scheduling.batch_invariant) return usual;
  const std::span<const Instance> instances = instances_for(problem);
  const auto twin = std::ranges::find_if(instances, [&](const Instance& instance) {
    const Config& other = instance.config;
    return other.consumers == 2 && other.inputs == config.inputs && other.dim == config.dim &&
           other.dim_v == config.dim_v && other.general == config.general;
  });
  if (twin == instances.end()) return usual;
  const Choice smaller = tile_call(*twin, problem, sms);
  const auto waves = [&](const Choice& choice) {
    return core::ceil_div<int64_t>(max_items(problem.batching, choice.tiling), sms / choice.cluster);
  };
  return 5 * waves(smaller) <= 6 * waves(usual) ? smaller : usual;
}

// Returns the most M tiles that a call's partials can fill, when `ctas` CTAs run it.
size_t max_m_tiles(const Config& config, int32_t ctas) {
  return size_t{plan::kMaxSplitRounds} * ctas * config.consumers;
}

PartialSpace lay_out_partials(std::byte* memory, const Config& config, int32_t sms) {
  const size_t m_tiles = max_m_tiles(config, sms);
  return {memory, reinterpret_cast<gpu::SharedCounter*>(memory + (m_tiles * config.m_tile_partial_bytes()))};
}

}  // namespace

std::string name_of(const Config& config) {
  return core::concat("prefill ", core::name_of(config.score_type()), " dim ", config.dim,
                      config.dim_v != config.dim ? core::concat("/", config.dim_v) : "", " tile ",
                      config.consumers * kMTileRows, "x", config.tile_keys, config.converts_keys() ? " fp8 cache" : "",
                      config.inputs == Inputs::kE4M3Keys ? " copied v" : "", config.general ? " general" : "");
}

std::optional<Choice> choose(const core::Problem& problem, int32_t sms) {
  if (!has_tensor_map(problem.q)) return {};
  const bool general = core::needs_general_kernel(problem) || !stores_in_chunks(problem);
  for (const Instance& instance : instances_for(problem)) {
    const Config& config = instance.config;
    if (!takes_inputs(config, problem) || !fits(config, problem.shape) || (general && !config.general)) continue;
    Choice choice = tile_call(instance, problem, sms);
    // Items are counted in 32 bits, with room for each cluster's last increment of the counter.
    if (max_items(problem.batching, choice.tiling) > core::kMaxTokens / 2) return {};
    choose_splits(problem, choice, sms);
    if (choice.max_partials == 0) return choose_consumers(problem, choice, sms);
    if (config.has_split_kv) return choice;
  }
  return {};
}

size_t partial_space_bytes(const core::Problem& problem, int32_t sms) {
  if (!plan::may_split_keys(problem)) return 0;
  size_t max_bytes = 0;
  for (const Instance& instance : instances_for(problem)) {
    const Config& config = instance.config;
    if (!takes_inputs(config, problem) || !fits(config, problem.shape)) continue;
    const size_t m_tiles = max_m_tiles(config, sms);
    max_bytes = core::max(max_bytes, m_tiles * (config.m_tile_partial_bytes() + gpu::kCounterBytes));
    if (config.general) break;  // a general kernel takes every call that those before it do not
  }
  return gpu::whole_lines(max_bytes);
}

void launch(const core::Problem& problem, const Choice& choice, int32_t sms, const plan::PrefillPlan* plan,
            void* counter, std::byte* partial_space, const core::Execution& execution) {
  const Config& config = choice.instance->config;
  const core::Shape& shape = problem.shape;
  const auto unsplit_items = static_cast<int32_t>(max_items(problem.batching, choice.tiling));
  const int32_t items =
      plan != nullptr ? unsplit_items + choice.max_partials : unsplit_items * choice.splits;  // an upper bound
  const int32_t clusters = core::min(sms / choice.cluster, items);
  // Dynamic scheduling costs an atomic per item, and items of a tile or two differ too little to repay that.
  const bool all_short = problem.batching.uniform() && problem.batching.max_len_k <= 2 * config.tile_keys;
  const bool is_dynamic = !has_equal_items(problem) && !all_short && items > clusters;
  // Sink tokens can add a tile, so only keys that fill half a segment are sure to fit in one.
  const bool has_one_segment = problem.batching.max_len_k <= plan::kSegmentKeys / 2;
  const bool knows_all_items = !is_dynamic && plan == nullptr && !core::has_lookups(problem) && has_one_segment;
  const bool gathers = choice.gathers;
  const bool in_chunks = stores_in_chunks(problem);
  const BoxShape row_box{choice.packing.heads, choice.packing.queries};
  const BoxShape key_box{1, box_keys(problem.batching, config, choice.cluster)};
  const Parameters parameters{
      .q_map = make_tensor_map(problem.q, shape.heads, shape.dim, row_box, counter),
      .k_map = gathers ? RaggedTensorMap{} : make_tensor_map(problem.k, shape.kv_heads, shape.dim, key_box, counter),
      .v_map = gathers ? RaggedTensorMap{} : make_tensor_map(problem.v, shape.kv_heads, shape.dim_v, key_box, counter),
      .out_map = config.stages_output() && in_chunks
                     ? make_tensor_map(problem.out, shape.heads, shape.dim_v, row_box, counter)
                     : RaggedTensorMap{},
      .packing = choice.packing,
      .tiling = choice.tiling,
      .order = {choice.tiling.head_groups / shape.kv_heads, has_equal_items(problem) ? 1 : 2 * clusters},
      .cluster = choice.cluster,
      .key_grid = key_grid(problem.batching, key_box, !gathers),
      .items = items,
      .splits = choice.splits,
      .items_at_once = knows_all_items ? config.max_items_at_once() : 1,
      .value_slices = choice.value_slices,
      .gathers = gathers,
      .output_in_chunks = in_chunks,
      .rotary_vectorized = gpu::can_vectorize_rotary(problem.rotary),
      .plan = plan,
      .counter = is_dynamic ? static_cast<gpu::SharedCounter*>(counter) : nullptr,
      .partial_space = choice.max_partials != 0 ? lay_out_partials(partial_space, config, sms) : PartialSpace{},
      .errors = execution.errors,
      .problem = problem,
  };
  const gpu::Grid grid{.ctas = static_cast<uint32_t>(clusters * choice.cluster),
                       .cluster = static_cast<uint32_t>(choice.cluster),
                       .uses_pdl = problem.scheduling.sm_margin == 0};
  gpu::launch(choice.instance->kernel, grid, execution, parameters);
}

}  // namespace heedful::sm90::prefill
