#include "cuda/sm90/mla/launch.hpp"

#include <numeric>

#include "core/error.hpp"
#include "core/sparsity.hpp"
#include "cuda/sm90/mla/config.hpp"
#include "cuda/sparse/launch.hpp"

namespace heedful::sm90::mla {
namespace {

void check_queries(const char* name, const core::HeadTensor& queries) {
  if (has_tensor_map(queries)) return;
  core::fail(HEEDFUL_INVALID_LAYOUT, name, ": got strides (", queries.outer_stride, ", ", queries.token_stride, ", ",
             queries.head_stride, "), which span more than the GPU's TMA reaches; 16 GB always work");
}

std::span<const Instance> instances_for(const core::Problem& problem) {
  const bool is_bfloat16 = problem.q.dtype == core::DType::kBFloat16 && !core::is_fp8(problem.v.dtype);
  return is_bfloat16 ? bfloat16_instances() : float16_instances();
}

const Instance& instance_for(const core::Problem& problem) {
  check_queries("q_latent", problem.q_latent);
  check_queries("q_rope", problem.q);
  for (const Instance& instance : instances_for(problem)) {
    const Config& config = instance.config;
    if (config.listed != core::has_lists(problem) || config.records != core::is_records(problem.v.dtype)) continue;
    if (problem.shape.dim_v <= config.latent && config.fp8_cache == core::is_fp8(problem.v.dtype)) return instance;
  }
  gpu::refuse_in_sample_build();
}

// A box is at most half a tile, so that each CTA of a cluster can load half. It is the same without a cluster, so that
// the output's bits are too.
int32_t box_keys(const core::Batching& batching) { return std::gcd(kTileKeys / 2, batching.page_size); }

void launch(const gpu::Launch& launch) {
  const core::Problem& problem = launch.call.problem;
  const core::Shape& shape = problem.shape;
  const bool gathers = launch.offer.gathers;
  const BoxShape box{1, box_keys(problem.batching)};
  const core::GqaPacking& packing = launch.call.packing();
  // TMA takes longer to fill a row with zeros than to load it.
  const BoxShape row_box{packing.heads, core::clamp(problem.batching.max_len_q, 1, packing.queries)};
  const RaggedTensorMap q_latent_map =
      make_tensor_map(problem.q_latent, shape.heads, shape.dim_v, row_box, launch.scratch);
  Parameters parameters{
      .q_latent_map = q_latent_map,
      .q_rope_map =
          shape.dim == 0 ? q_latent_map : make_tensor_map(problem.q, shape.heads, shape.dim, row_box, launch.scratch),
      .latent_map = gathers ? RaggedTensorMap{} : make_tensor_map(problem.v, 1, shape.dim_v, box, launch.scratch),
      .rope_map = gathers ? RaggedTensorMap{} : make_tensor_map(problem.k, 1, shape.dim, box, launch.scratch),
      .cluster = static_cast<int32_t>(launch.grid.cluster),
      .key_grid = key_grid(problem.batching, box, !gathers),
      .gathers = gathers,
      .call = launch.call};
  const Instance& instance = launch.instance<Config>();
  if (!instance.config.listed) return gpu::launch(instance.kernel, launch.grid, launch.execution, parameters);
  parameters.call = sparse::call_with_rotary(launch);
  gpu::launch(instance.kernel, launch.grid, launch.execution, ListedParameters{parameters, sparse::Call::of(launch)});
}

}  // namespace

std::string name_of(const Config& config) {
  return core::concat(config.listed ? "sparse mla " : "mla ", core::name_of(config.type), " latent ", config.latent,
                      config.fp8_cache ? " fp8 cache" : "", config.records ? " records" : "");
}

void offer(const core::Problem& problem, const gpu::Target& target, gpu::Offers& offers) {
  constexpr float kEfficiency = 0.7F;
  constexpr float kConversionTime = 2.3F;  // of a tile of records
  const Instance& instance = instance_for(problem);
  const Config& config = instance.config;
  const bool gathers = config.listed || config.fp8_cache || !loads_by_tma(problem, box_keys(problem.batching));
  plan::KernelShape shape{.dispatch = plan::Dispatch::kChains,
                          .rows = kRows,
                          .row_step = config.listed ? kRows : 0,
                          .stack_rows = config.listed ? 0 : kRows,
                          .stack_efficiency = kEfficiency,
                          .tile_keys = kTileKeys,
                          .dim = config.latent + kRopeChannels,
                          .dim_v = config.latent,
                          // From 128 rows, L2 could not feed each CTA separately.
                          .pairs_groups = !gathers && target.machine.sms % 2 == 0,
                          .tiles_in_flight = 1.5F,
                          .efficiency = kEfficiency,
                          .item_time = 4,
                          .start_time = 3};
  if (config.listed) sparse::pack_for_lists(problem, shape);
  if (config.records) shape.issue_time = kConversionTime;
  offers.add(shape, {.launch = launch, .instance = &instance, .name = instance.name, .gathers = gathers});
}

}  // namespace heedful::sm90::mla
