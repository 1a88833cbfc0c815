#include "cuda/sm90/mla/launch.hpp"

#include <numeric>

#include "core/error.hpp"
#include "cuda/common/mla_layout.hpp"

namespace heedful::sm90::mla {
namespace {

void check_queries(const char* name, const core::HeadTensor& queries) {
  if (has_tensor_map(queries)) return;
  core::fail(HEEDFUL_INVALID_LAYOUT, name, ": got strides (", queries.outer_stride, ", ", queries.token_stride, ", ",
             queries.head_stride, "), which span more than the GPU's TMA reaches; 16 GB always work");
}

std::span<const Instance> instances_for(const core::Problem& problem) {
  return problem.v.dtype == core::DType::kBFloat16 ? bfloat16_instances() : float16_instances();
}

const Instance& instance_for(const core::Problem& problem) {
  check_queries("q_latent", problem.q_latent);
  check_queries("q_rope", problem.q);
  for (const Instance& instance : instances_for(problem)) {
    const Config& config = instance.config;
    if (problem.shape.dim_v <= config.latent && config.fp8_cache == core::is_fp8(problem.v.dtype)) return instance;
  }
  gpu::refuse_in_sample_build();
}

// A box is at most half a tile, so that each CTA of a cluster can load half. It is the same without a cluster, so that
// the output's bits are too.
int32_t box_keys(const core::Batching& batching) { return std::gcd(kTileKeys / 2, batching.page_size); }

// The more splits a sequence has, the closer together the CTAs end, and the less time a speculative prefetch has. It
// then only delays the loads of Q.
int32_t max_speculative_bytes(const core::Problem& problem, const plan::DecodeSchedule& schedule) {
  constexpr int32_t kTileBytes = gpu::MlaTile{kRows, kTileKeys, gpu::kMaxLatentChannels}.bytes(2);
  const auto has_splits_up_to = [&](int64_t splits) { return splits * problem.batching.batch >= schedule.ranges; };
  if (has_splits_up_to(4)) return gpu::DecodeCall::kMaxSpeculativeBytes;
  return has_splits_up_to(10) ? kTileBytes : 0;
}

}  // namespace

std::string name_of(const Config& config) {
  return core::concat("mla ", core::name_of(config.type), " latent ", config.latent,
                      config.fp8_cache ? " fp8 cache" : "", config.plain_step ? " plain step" : "");
}

Choice choose(const core::Problem& problem, int32_t sms) {
  const Instance& instance = instance_for(problem);
  const auto [layout, workspace_bytes] =
      gpu::lay_out_mla(problem, {kRows, kTileKeys, instance.config.latent, true}, sms);
  const plan::DecodeSchedule& schedule = layout.schedule;
  const bool gathers = instance.config.fp8_cache || !loads_by_tma(problem, box_keys(problem.batching));
  // From 128 rows, L2 could not feed each CTA separately, so clusters of two multicast.
  const bool multicasts =
      !gathers && schedule.head_groups % 2 == 0 && schedule.head_group_ctas == schedule.head_groups && sms % 2 == 0;
  const Instance& plain = instances_for(problem).back();
  return {gpu::is_plain_step(problem, schedule, plain.config.step_types()) ? &plain : &instance, layout,
          multicasts ? 2 : 1, gathers, workspace_bytes};
}

void launch(const core::Problem& problem, const Choice& choice, const plan::PlannedSequence* plan, std::byte* workspace,
            gpu::Predecessor predecessor, const core::Execution& execution) {
  const core::Shape& shape = problem.shape;
  const BoxShape box{1, box_keys(problem.batching)};
  const core::GqaPacking& packing = choice.layout.schedule.packing;
  // TMA takes longer to fill a row with zeros than to load it.
  const BoxShape row_box{packing.heads, core::clamp(problem.batching.max_len_q, 1, packing.queries)};
  const bool cooperative = choice.cooperative_combine();
  Parameters parameters{
      .q_latent_map = make_tensor_map(problem.q_latent, shape.heads, shape.dim_v, row_box, workspace),
      .q_rope_map = make_tensor_map(problem.q, shape.heads, shape.dim, row_box, workspace),
      .latent_map = choice.gathers ? RaggedTensorMap{} : make_tensor_map(problem.v, 1, shape.dim_v, box, workspace),
      .rope_map = choice.gathers ? RaggedTensorMap{} : make_tensor_map(problem.k, 1, shape.dim, box, workspace),
      .cluster = choice.cluster,
      .key_grid = key_grid(problem.batching, box, !choice.gathers),
      .gathers = choice.gathers,
      .output_in_chunks = gpu::has_16_bit_output_in_chunks(problem),
      .partials = cooperative ? nullptr : gpu::PartialList::after(choice.layout.partials, workspace),
      .counters = gpu::counters_after(choice.layout.partials, workspace),
      .call = gpu::DecodeCall::of(problem, choice.layout.schedule, plan, workspace, predecessor, execution),
  };
  // A second launch keeps the next call's CTAs from starting early under PDL, so speculation would gain nothing.
  parameters.call.speculative_bytes = core::min(
      parameters.call.speculative_bytes, cooperative ? max_speculative_bytes(problem, choice.layout.schedule) : 0);
  gpu::launch(choice.instance->kernel, parameters.call.grid(choice.cluster), execution, parameters);
  gpu::combine_partials<true>(parameters.call, parameters.partials, choice.layout.partials.count, execution);
}

}  // namespace heedful::sm90::mla
