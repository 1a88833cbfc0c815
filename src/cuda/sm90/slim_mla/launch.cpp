#include "cuda/sm90/slim_mla/launch.hpp"

#include "core/error.hpp"
#include "cuda/common/mla_layout.hpp"

namespace heedful::sm90::slim_mla {
namespace {

// A tile's latents must be one TMA box. With latents half as wide, the softmax would not keep up with memory.
bool suits_cache(const core::Problem& problem) {
  const int32_t latent = problem.shape.dim_v;
  return core::is_16_bit(problem.v.dtype) && latent > kLatent / 2 && latent % kPanelChannels == 0 &&
         problem.batching.page_size % kTileKeys == 0 && loads_by_tma(problem, kTileKeys);
}

std::span<const Instance> instances_for(const core::Problem& problem) {
  return problem.v.dtype == core::DType::kBFloat16 ? bfloat16_instances() : float16_instances();
}

}  // namespace

std::string name_of(const Config& config) {
  return core::concat("slim mla ", core::name_of(config.type), config.plain_step ? " plain step" : "");
}

std::optional<Choice> choose(const core::Problem& problem, int32_t sms) {
  const int64_t rows = int64_t{problem.shape.heads} * core::max(problem.batching.max_len_q, 1);
  // This kernel has no combine launch, and a CTA that has a sequence to itself is slower than in the 64-row kernel.
  if (!problem.scheduling.planner_chooses_splits()) return std::nullopt;
  // With so few rows all heads are one head group, as cooperative_combine.cuh needs.
  if (rows > kRows || !suits_cache(problem)) return std::nullopt;
  const plan::DecodeLayout layout = gpu::lay_out_mla(problem, {kRows, kTileKeys, kLatent, true}, sms).layout;
  const std::span<const Instance> instances = instances_for(problem);
  const bool is_plain = gpu::is_plain_step(problem, layout.schedule, instances.back().config.step_types());
  return Choice{is_plain ? &instances.back() : &instances.front(), layout};
}

void launch(const core::Problem& problem, const Choice& choice, const plan::PlannedSequence* plan, std::byte* workspace,
            gpu::Predecessor predecessor, const core::Execution& execution) {
  const BoxShape box{1, kTileKeys};
  const Parameters parameters{
      .latent_map = make_panel_map(problem.v, problem.shape.dim_v, kLatent / kPanelChannels, kTileKeys, workspace),
      .rope_map = make_tensor_map(problem.k, 1, problem.shape.dim, box, workspace),
      .key_grid = key_grid(problem.batching, box, true),
      .output_in_chunks = gpu::has_16_bit_output_in_chunks(problem),
      .counters = gpu::counters_after(choice.layout.partials, workspace),
      .call = gpu::DecodeCall::of(problem, choice.layout.schedule, plan, workspace, predecessor, execution),
  };
  gpu::launch(choice.instance->kernel, parameters.call.grid(), execution, parameters);
}

}  // namespace heedful::sm90::slim_mla
