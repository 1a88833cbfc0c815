#include "cuda/sm80/launch.hpp"

#include "core/score_options.hpp"
#include "cuda/sparse/launch.hpp"
#include "plan/key_copy.hpp"

namespace heedful::sm80 {
namespace {

void launch(const gpu::Launch& launch) {
  const core::Problem& problem = launch.call.problem;
  const int32_t row_bytes = (problem.shape.dim | problem.shape.dim_v) * core::element_bytes(problem.v.dtype);
  const bool evenly_spaced =
      problem.batching.page_size == 0 && !plan::reads_key_copy(problem) && row_bytes % gpu::kAlignment == 0;
  sparse::launch_prefill(launch, launch.instance<Config>().kernel, Parameters{evenly_spaced, launch.call});
}

// The share of mma.sync's peak that an instance reaches on long sequences, as measured on an H100.
float efficiency_of(const Config& config, int32_t ctas) {
  constexpr float kIterationKeys = 12;  // an iteration's fixed cost, as so many keys of dim 128
  const auto tile_work = static_cast<float>(config.tile_keys * core::max(config.dim, 128)) / 128;
  return (config.m_tiles > 1 ? 0.8F : 0.68F) * (ctas > 1 ? 1.0F : 0.75F) * tile_work / (tile_work + kIterationKeys);
}

}  // namespace

std::string name_of(const Config& config) {
  return core::concat(config.sparse ? "sparse prefill " : "prefill ", core::name_of(config.type), " dim ", config.dim,
                      " tile ", config.rows(), "x", config.tile_keys, config.fp8_cache ? " fp8 cache" : "",
                      config.general ? " general" : "");
}

void offer_prefill(const core::Problem& problem, const gpu::Target& target, std::span<const Instance> instances,
                   size_t shared_budget, gpu::Offers& offers) {
  const bool general = core::needs_general_kernel(problem) || !gpu::has_16_bit_output_in_chunks(problem);
  const Config* first = nullptr;
  for (const Instance& instance : instances) {
    const Config& config = instance.config;
    const int32_t ctas =
        core::min(static_cast<int32_t>(shared_budget / (instance.kernel.shared_bytes + target.device.reserved_bytes())),
                  kMaxCtas);
    const bool can_run = config.fp8_cache == core::is_fp8(problem.v.dtype) && (config.general || !general) &&
                         config.dim >= core::max(problem.shape.dim, problem.shape.dim_v) && ctas != 0;
    if (!can_run || config.sparse != (problem.sparsity != nullptr)) continue;
    if (!sparse::fits_squares(problem, config.rows(), 1, config.tile_keys)) continue;
    if (first == nullptr) first = &config;
    if (config.general != first->general || config.padded_dim() != first->padded_dim()) continue;
    offers.add({.dispatch = plan::Dispatch::kQueue,
                .rows = config.rows(),
                .heads = sparse::heads_for_mask(problem, config.rows()),
                .tile_keys = config.tile_keys,
                .dim = config.dim,
                .dim_v = config.dim,
                // CTAs spread over all SMs, so only launching fewer of them leaves some SMs free.
                .ctas_per_sm = problem.scheduling.sm_margin != 0 ? 1 : ctas,
                .tiles_in_flight = 1,
                .efficiency = target.machine.mma_sync_share * efficiency_of(config, ctas),
                .item_time = 5,
                .start_time = 2},
               {.launch = launch, .instance = &instance, .name = instance.name});
  }
}

}  // namespace heedful::sm80
