#include "cuda/sm90/prefill/launch.hpp"

#include <algorithm>
#include <numeric>

#include "core/score_options.hpp"
#include "cuda/sm90/prefill/config.hpp"
#include "cuda/sm90/prefill/value_copy.hpp"
#include "cuda/sparse/launch.hpp"

namespace heedful::sm90::prefill {
namespace {

constexpr int kPanelChannels = 64;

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

int32_t box_keys(const core::Batching& batching, const Config& config, int32_t cluster) {
  // The CTAs of a cluster need a box each.
  const int32_t keys = std::gcd(config.tile_keys, batching.page_size);
  return keys == config.tile_keys ? keys / cluster : keys;
}

bool fits(const Config& config, const core::Shape& shape) {
  return shape.dim <= config.dim && shape.dim_v <= (config.dim >= 256 ? config.dim : config.dim_v);
}

void launch(const gpu::Launch& launch) {
  const Instance& instance = launch.instance<Config>();
  const Config& config = instance.config;
  gpu::Call call = config.listed ? sparse::call_with_rotary(launch) : launch.call;
  core::Problem& problem = call.problem;
  if (config.inputs == Inputs::kE4M3Keys) problem.v = copy_values(problem, launch.scratch, launch.execution);
  const core::Shape& shape = problem.shape;
  const bool gathers = launch.offer.gathers;
  const bool in_chunks = stores_in_chunks(problem);
  const BoxShape row_box{call.packing().heads, call.packing().queries};
  const BoxShape key_box{1, box_keys(problem.batching, config, launch.list.cluster)};
  const auto map_if = [&](bool is_used, const core::HeadTensor& tensor, int32_t heads, int32_t dim, BoxShape box) {
    return is_used ? make_tensor_map(tensor, heads, dim, box, launch.scratch) : RaggedTensorMap{};
  };
  const RaggedTensorMap q_map = map_if(true, problem.q, shape.heads, shape.dim, row_box);
  const RaggedTensorMap k_map = map_if(!gathers, problem.k, shape.kv_heads, shape.dim, key_box);
  const RaggedTensorMap v_map = map_if(!gathers, problem.v, shape.kv_heads, shape.dim_v, key_box);
  const auto last_if = [&](bool is_used, const RaggedTensorMap& whole, const core::HeadTensor& tensor, int32_t heads,
                           int32_t dim, BoxShape box) {
    const int32_t channels = core::round_up(config.dim, kPanelChannels);
    if (!is_used || !config.trims_boxes()) return LastPanel{};
    if (dim == channels) return LastPanel{whole.map, kPanelChannels / gpu::kVecChannels};
    return make_last_panel(tensor, heads, dim, channels - kPanelChannels, box, launch.scratch);
  };
  const Parameters parameters{
      .q_map = q_map,
      .k_map = k_map,
      .v_map = v_map,
      .out_map = map_if(config.stages_output() && in_chunks, problem.out, shape.heads, shape.dim_v, row_box),
      .q_last = last_if(true, q_map, problem.q, shape.heads, shape.dim, row_box),
      .k_last = last_if(!gathers, k_map, problem.k, shape.kv_heads, shape.dim, key_box),
      .v_last = last_if(!gathers, v_map, problem.v, shape.kv_heads, shape.dim_v, key_box),
      .cluster = launch.list.cluster,
      .key_grid = key_grid(problem.batching, key_box, !gathers),
      .gathers = gathers,
      .output_in_chunks = in_chunks,
      .rotary_vectorized = gpu::can_vectorize_rotary(problem.rotary),
      .call = call};
  if (!config.listed) return sparse::launch_prefill(launch, instance.kernel, parameters);
  gpu::launch(instance.kernel, launch.grid, launch.execution, ListedParameters{parameters, sparse::Call::of(launch)});
}

// The share of the tensor cores' peak that an instance reaches on long sequences, as measured on an H100.
float efficiency_of(const Config& config, int32_t cluster) {
  constexpr float kIterationKeys = 20;  // an iteration's fixed cost, as so many keys of dim 128
  const auto tile_work = static_cast<float>(config.tile_keys * core::max(config.dim, 128)) / 128;
  float share = 0.9F * tile_work / (tile_work + kIterationKeys);
  // Below dim 128 the tensor cores wait for the softmax, unless a third consumer fills that time.
  if (config.dim < 128 && config.consumers < 3) share *= 0.56F + (0.44F * static_cast<float>(config.dim) / 128);
  if (config.general) share *= 0.8F;
  if (config.converts_values()) share *= 0.85F;
  // Multicast halves the reads of L2, which saves power.
  if (cluster > 1) share *= 1.02F;
  return share;
}

constexpr float kIdleSaving = 0.14F;     // An idle consumer saves no more than a kernel without it does.
constexpr float kListedTileTime = 1.5F;  // for the producer warps to gather a tile

// The time that one warp takes to gather a tile of K, beside another with V.
float gather_time(const core::Problem& problem, const Config& config) {
  constexpr float kPanelTime = 0.009F;  // for each key
  constexpr int32_t kLeastPanels = 3;   // A key's look-up takes as long as so many.
  const int32_t panel_channels = 128 / core::element_bytes(problem.v.dtype);
  const int32_t panels = core::ceil_div(config.dim, panel_channels) + core::ceil_div(config.dim_v, panel_channels);
  return kPanelTime * static_cast<float>(config.tile_keys * core::max(panels, kLeastPanels));
}

// A block mask fixes where tiles start. TMA cannot follow it where a box would cross a page or be clipped at both ends.
bool squares_suit_tma(const core::Problem& problem) {
  const core::Batching& batching = problem.batching;
  return core::block_mask_of(problem) == nullptr ||
         (!problem.rules.is_local() && !(batching.page_table && batching.leftpad_k));
}

void offer_instance(const core::Problem& problem, const gpu::Target& target, const Instance& instance,
                    gpu::Offers& offers) {
  const Config& config = instance.config;
  const int32_t heads = sparse::heads_for_mask(problem, kMTileRows);
  if (!sparse::fits_squares(problem, kMTileRows, config.consumers, config.tile_keys)) return;
  const bool may_multicast = problem.sparsity == nullptr && !config.converts_values() &&
                             !problem.scheduling.batch_invariant && target.machine.sms % 2 == 0;
  for (int32_t cluster = 1; cluster <= (may_multicast ? 2 : 1); ++cluster) {
    const int32_t box = box_keys(problem.batching, config, cluster);
    const bool gathers = config.listed || !loads_by_tma(problem, box) || !squares_suit_tma(problem);
    if (gathers && cluster > 1) return;
    plan::KernelShape shape{
        .dispatch = plan::Dispatch::kQueue,
        .rows = kMTileRows,
        .m_tiles = cluster * config.consumers,
        .idle_saving = config.may_idle() ? kIdleSaving : 0,
        .heads = heads,
        .tile_keys = config.tile_keys,
        .dim = config.dim,
        .dim_v = config.dim_v,
        .cluster = cluster,
        // Under `batch_invariant` the choice must not depend on the pages.
        .issue_time = gathers && !problem.scheduling.batch_invariant ? gather_time(problem, config) : 0,
        .tiles_in_flight = static_cast<float>(config.key_stages),
        .efficiency = efficiency_of(config, cluster),
        .item_time = 1.8F / static_cast<float>(config.query_buffers),
        .draw_time = 2.5F,
        .start_time = 6};
    if (config.listed) {
      sparse::pack_for_lists(problem, shape);
      shape.issue_time = kListedTileTime;
    }
    offers.add(shape, {.launch = launch, .instance = &instance, .name = instance.name, .gathers = gathers});
  }
}

}  // namespace

std::string name_of(const Config& config) {
  return core::concat(config.sparse   ? "sparse prefill "
                      : config.listed ? "sparse listed prefill "
                                      : "prefill ",
                      core::name_of(config.score_type()), " dim ", config.dim,
                      config.dim_v != config.dim ? core::concat("/", config.dim_v) : "", " tile ",
                      config.consumers * kMTileRows, "x", config.tile_keys, config.converts_keys() ? " fp8 cache" : "",
                      config.inputs == Inputs::kE4M3Keys ? " copied v" : "", config.general ? " general" : "");
}

size_t scratch_bytes(const core::Problem& problem) {
  const auto reads_copy = [&](const Instance& instance) {
    return instance.config.inputs == Inputs::kE4M3Keys && fits(instance.config, problem.shape);
  };
  const size_t bytes = value_copy_bytes(problem);
  return bytes != 0 && !core::needs_general_kernel(problem) && std::ranges::any_of(instances_for(problem), reads_copy)
             ? bytes
             : 0;
}

void offer(const core::Problem& problem, const gpu::Target& target, gpu::Offers& offers) {
  const bool has_lists = core::has_lists(problem);
  // Under `batch_invariant` a call has two kernels, whose items could not read the same unions.
  if (!has_tensor_map(problem.q) || (has_lists && problem.scheduling.batch_invariant)) return;
  const bool general = core::needs_general_kernel(problem) || !stores_in_chunks(problem);
  const Config* first = nullptr;
  for (const Instance& instance : instances_for(problem)) {
    const Config& config = instance.config;
    if (config.listed != has_lists || config.sparse != (problem.sparsity != nullptr && !has_lists)) continue;
    if (!takes_inputs(config, problem) || !fits(config, problem.shape) || (general && !config.general)) continue;
    if (first == nullptr) first = &config;
    if (config.general == first->general && config.inputs == first->inputs &&
        config.dim <= core::round_up(first->dim, kPanelChannels)) {
      offer_instance(problem, target, instance, offers);
    }
  }
}

}  // namespace heedful::sm90::prefill
