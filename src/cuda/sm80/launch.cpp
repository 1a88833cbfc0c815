#include "cuda/sm80/launch.hpp"

#include "core/score_options.hpp"
#include "cuda/sparse/launch.hpp"
#include "plan/key_copy.hpp"

namespace heedful::sm80 {
namespace {

bool has_evenly_spaced_runs(const core::Problem& problem, const Config& config) {
  const int32_t row_bytes = (problem.shape.dim | problem.shape.dim_v) * core::element_bytes(problem.v.dtype);
  return problem.batching.page_size % config.run_rows() == 0 && !plan::reads_key_copy(problem) &&
         row_bytes % gpu::kAlignment == 0;
}

void launch(const gpu::Launch& launch) {
  const Instance& instance = launch.instance<Config>();
  sparse::launch_prefill(launch, instance.kernel,
                         Parameters{has_evenly_spaced_runs(launch.call.problem, instance.config), launch.call});
}

// The share of mma.sync's peak that an instance reaches on long sequences, as measured on an H100.
float efficiency_of(const core::Problem& problem, const Config& config, int32_t ctas) {
  constexpr float kIterationKeys = 12;  // an iteration's fixed cost, as so many keys of dim 128
  const auto tile_work = static_cast<float>(config.tile_keys * core::max(config.dim, 128)) / 128;
  float share = 0.8F * tile_work / (tile_work + kIterationKeys);
  // One M tile reads twice as much of shared memory. Below dim 128 the softmax hides most of that.
  if (config.m_tiles == 1) share *= config.dim < 128 ? 0.95F : 0.85F;
  if (ctas == 1) share *= 0.75F;
  // Under `batch_invariant` the choice must not depend on the pages.
  if (!problem.scheduling.batch_invariant && !has_evenly_spaced_runs(problem, config)) share *= 0.85F;
  return share;
}

// Turing waits for each of an item's first loads in turn.
float item_time(const Config& config) {
  return config.loads_through_registers() ? 5 : 1 + (1.5F * static_cast<float>(config.m_tiles));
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
                  config.ctas);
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
                .efficiency = target.machine.mma_sync_share * efficiency_of(problem, config, ctas),
                .item_time = item_time(config),
                .start_time = 2},
               {.launch = launch, .instance = &instance, .name = instance.name});
  }
}

}  // namespace heedful::sm80
