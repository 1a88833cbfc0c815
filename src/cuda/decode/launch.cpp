#include "cuda/decode/launch.hpp"

#include "core/score_options.hpp"

namespace heedful::decode {
namespace {

Kind kind_for(const core::Problem& problem) {
  if (problem.q_latent) return Kind::kMla;
  const bool is_plain = !core::needs_general_kernel(problem) && !problem.rotary && core::is_16_bit(problem.q.dtype) &&
                        problem.shape.dim % gpu::kVecChannels == 0 && gpu::has_16_bit_output_in_chunks(problem) &&
                        problem.v.dtype != core::DType::kE5M2;
  return is_plain ? Kind::kPlain : Kind::kGeneral;
}

void launch(const gpu::Launch& launch) {
  const Instance& instance = launch.instance<Config>();
  const int32_t rows = launch.list.stack_queries != 0 ? launch.offer.stack_rows : item_rows(launch.list.tiling);
  gpu::Grid grid = launch.grid;
  grid.shared_bytes = instance.config.shared_bytes(rows, launch.offer.stages);
  gpu::launch(instance.kernel, grid, launch.execution,
              Parameters{launch.offer.stages, instance.config.query_bytes(rows), launch.call});
}

// The share of an SM's peak that an instance reaches, as measured on an H100.
float efficiency_of(const Config& config, const plan::Machine& machine) {
  if (config.uses_wgmma) return 0.55F;
  constexpr float kSubtileKeys = 14;  // a subtile's fixed cost, as so many keys of 128 channels
  const auto work = static_cast<float>(config.subtile_keys() * config.m_tiles * config.warp_channels()) / 128;
  return machine.mma_sync_share * (config.fp8_cache ? 0.4F : 0.7F) * work / (work + kSubtileKeys);
}

// Warps that divide the keys merge their rows in rounds, a vec to a thread. The first takes no longer than a plain
// store.
float merge_time(const Config& config, int64_t rows) {
  constexpr float kRoundTime = 0.45F;
  if (config.uses_wgmma || config.channel_warps() > 1 || 2 * rows > config.max_rows()) return 0;
  return kRoundTime * static_cast<float>(core::ceil_div<int64_t>(rows * config.dim / gpu::kVecChannels, kThreads) - 1);
}

}  // namespace

std::string name_of(const Config& config) {
  return core::concat(config.is_mla() ? "mla " : "decode ", core::name_of(config.type), " dim ", config.dim,
                      config.m_tiles > 1 ? core::concat(" rows ", config.max_rows()) : "",
                      config.uses_wgmma ? " wgmma" : "",
                      config.channel_warps() == 1 && !config.uses_wgmma && config.key_warps < kWarps
                          ? core::concat(" subtile ", config.subtile_keys())
                          : "",
                      config.fp8_cache ? " fp8 cache" : "", config.kind == Kind::kGeneral ? " general" : "");
}

std::span<const Instance> narrowest(const core::Problem& problem, std::span<const Instance> instances, Kind wanted) {
  const auto first = std::ranges::find_if(instances, [&](const Instance& instance) {
    const Config& config = instance.config;
    return config.fp8_cache == core::is_fp8(problem.v.dtype) &&
           config.dim >= core::max(problem.shape.dim, problem.shape.dim_v) &&
           (config.kind == wanted || (config.kind == Kind::kGeneral && wanted == Kind::kPlain));
  });
  if (first == instances.end()) gpu::refuse_in_sample_build();
  const auto differs = [&found = first->config](const Instance& instance) {
    const Config& config = instance.config;
    return config.fp8_cache != found.fp8_cache || config.dim != found.dim || config.kind != found.kind;
  };
  return {first, std::find_if(first, instances.end(), differs)};
}

std::optional<Fit> fit(const core::Problem& problem, const gpu::Target& target, const Config& config,
                       size_t shared_budget, size_t other_bytes) {
  constexpr int32_t kCtas = 2;
  const auto ctas_with = [&](int64_t rows, int32_t stages) {
    const size_t bytes =
        config.shared_bytes(static_cast<int>(rows), stages) + other_bytes + target.device.reserved_bytes();
    return core::min(static_cast<int32_t>(shared_budget / bytes), kCtas);
  };
  int32_t rows = config.max_rows();
  while (rows > config.warp_rows() && ctas_with(rows, 1) == 0) rows /= 2;
  // Under `batch_invariant` the price must not depend on the batch's longest sequence.
  const int32_t queries = problem.scheduling.batch_invariant ? rows : problem.batching.max_len_q;
  const int64_t used_rows = core::clamp<int64_t>(int64_t{problem.shape.gqa_ratio()} * queries, 1, rows);
  // While one CTA starts or ends an item another must keep the SM busy, so CTAs come before stages.
  const int32_t ctas = ctas_with(used_rows, 1);
  if (ctas == 0) return std::nullopt;
  // Turing's copies are synchronous, so a second stage gains it nothing.
  int32_t stages = target.device.compute_capability < 80 ? 1 : kMaxStages;
  while (stages > 1 && ctas_with(used_rows, stages) < ctas) --stages;
  int32_t free_rows = rows;
  while (free_rows > used_rows && ctas_with(free_rows, stages) < ctas) free_rows /= 2;
  return Fit{{.dispatch = plan::Dispatch::kChains,
              .rows = rows,
              .row_step = core::max(config.max_rows() / config.subtiles(), config.warp_rows()),
              .tile_keys = config.tile_keys(),
              .dim = config.is_mla() ? config.dim + config.key_dim() : config.dim,
              .dim_v = config.dim,
              // CTAs spread over all SMs, so only launching fewer of them leaves some SMs free.
              .ctas_per_sm = problem.scheduling.sm_margin != 0 ? 1 : ctas,
              .tiles_in_flight = static_cast<float>(stages) - 0.3F,
              .efficiency = efficiency_of(config, target.machine),
              .item_time = 3,
              .start_time = merge_time(config, used_rows)},
             stages,
             free_rows};
}

int32_t item_rows(const plan::Tiling& tiling) {
  return core::min(tiling.block_queries, tiling.packing.queries) * tiling.packing.heads;
}

void offer(const core::Problem& problem, const gpu::Target& target, std::span<const Instance> instances, int capability,
           size_t shared_budget, gpu::Offers& offers) {
  for (const Instance& instance : narrowest(problem, instances, kind_for(problem))) {
    if (std::optional<Fit> found = fit(problem, target, instance.config, shared_budget, 0)) {
      const Config stacks = instance.config.for_stacks(capability);
      if (found->free_rows >= stacks.query_tile_rows()) found->shape.stack_rows = found->free_rows;
      found->shape.stack_efficiency = efficiency_of(stacks, target.machine);
      offers.add(found->shape, {.launch = launch,
                                .instance = &instance,
                                .name = instance.name,
                                .stages = found->stages,
                                .stack_rows = found->free_rows});
    }
  }
}

}  // namespace heedful::decode
