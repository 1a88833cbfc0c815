#include "cuda/sm90/slim_mla/launch.hpp"

#include "core/records.hpp"
#include "core/sparsity.hpp"
#include "cuda/sm90/slim_mla/config.hpp"

namespace heedful::sm90::slim_mla {
namespace {

// A tile's latents must be one TMA box. With latents half as wide, the softmax would not keep up with memory.
bool suits_cache(const core::Problem& problem) {
  const int32_t latent = problem.shape.dim_v;
  if (latent <= kLatent / 2 || latent % kPanelChannels != 0) return false;
  if (core::has_lists(problem)) return true;
  return core::is_16_bit(problem.v.dtype) && problem.batching.page_size % kBoxKeys == 0 &&
         loads_by_tma(problem, kBoxKeys);
}

void launch(const gpu::Launch& launch) {
  const Instance& instance = launch.instance<Config>();
  if (instance.config.listed) {
    return gpu::launch(instance.kernel, launch.grid, launch.execution,
                       ListedParameters{sparse::Call::of(launch), sparse::call_with_rotary(launch)});
  }
  const core::Problem& problem = launch.call.problem;
  const BoxShape box{1, kBoxKeys};
  gpu::launch(instance.kernel, launch.grid, launch.execution,
              Parameters{.latent_map = make_panel_map(problem.v, problem.shape.dim_v, kLatent / kPanelChannels,
                                                      kBoxKeys, launch.scratch),
                         .rope_map = make_tensor_map(problem.k, 1, problem.shape.dim, box, launch.scratch),
                         .key_grid = key_grid(problem.batching, box, true),
                         .call = launch.call});
}

}  // namespace

std::string name_of(const Config& config) {
  return core::concat(config.listed ? "sparse slim mla " : "slim mla ", core::name_of(config.type),
                      config.records ? " records" : "");
}

void offer(const core::Problem& problem, const gpu::Target& target, gpu::Offers& offers) {
  if (!suits_cache(problem)) return;
  for (const Instance& instance :
       problem.q.dtype == core::DType::kBFloat16 ? bfloat16_instances() : float16_instances()) {
    const Config& config = instance.config;
    if (config.listed != core::has_lists(problem) || config.records != core::is_records(problem.v.dtype)) continue;
    const float efficiency = (config.listed ? 0.37F : 0.31F) * target.machine.mma_sync_share;
    const int32_t heads = plan::largest_divisor(problem.shape.heads, kRows);
    offers.add({.dispatch = plan::Dispatch::kChains,
                .rows = config.listed ? heads : kRows,
                .row_step = kRows,
                .heads = config.listed ? heads : 0,
                .stack_rows = config.listed ? 0 : kRows,
                .stack_efficiency = efficiency,
                .tile_keys = config.tile_keys(),
                .dim = kLatent + kRopeChannels,
                .dim_v = kLatent,
                .tiles_in_flight = kTilesInFlight,
                .efficiency = efficiency,
                .item_time = 2,
                .start_time = 0},
               {.launch = launch,
                .instance = &instance,
                .name = instance.name,
                // Under `batch_invariant` the kernels must not depend on the call's size.
                .takes_unshared = config.listed && !problem.scheduling.batch_invariant});
  }
}

}  // namespace heedful::sm90::slim_mla
