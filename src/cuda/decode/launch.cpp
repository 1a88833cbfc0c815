#include "cuda/decode/launch.hpp"

#include "core/score_options.hpp"

namespace heedful::decode {
namespace {

Kind kind_for(const core::Problem& problem) {
  if (problem.q_latent) return Kind::kMla;
  const bool is_plain = !core::needs_general_kernel(problem) && !problem.rotary && core::is_16_bit(problem.q.dtype) &&
                        problem.shape.dim % gpu::kVecChannels == 0 && gpu::has_16_bit_output_in_chunks(problem);
  return is_plain ? Kind::kPlain : Kind::kGeneral;
}

void launch(const gpu::Launch& launch) {
  const Instance& instance = launch.instance<Config>();
  const plan::Tiling& tiling = launch.list.tiling;
  const int32_t rows = core::min(tiling.block_queries, tiling.packing.queries) * tiling.packing.heads;
  gpu::Grid grid = launch.grid;
  grid.shared_bytes = instance.config.shared_bytes(rows, launch.offer.stages);
  gpu::launch(instance.kernel, grid, launch.execution,
              Parameters{launch.offer.stages, instance.config.query_bytes(rows), launch.call});
}

// The share of mma.sync's peak that an instance reaches, as measured on an H100.
float efficiency_of(const Config& config) {
  constexpr float kSubtileKeys = 14;  // a subtile's fixed cost, as so many keys of 128 channels
  const auto work = static_cast<float>(config.subtile_keys() * config.m_tiles * config.warp_channels()) / 128;
  return (config.fp8_cache ? 0.4F : 0.7F) * work / (work + kSubtileKeys);
}

void offer_instance(const core::Problem& problem, const gpu::Target& target, const Instance& instance,
                    size_t shared_budget, gpu::Offers& offers) {
  constexpr int32_t kCtas = 2;
  const Config& config = instance.config;
  const auto ctas_with = [&](int64_t rows, int32_t stages) {
    const size_t bytes = config.shared_bytes(static_cast<int>(rows), stages) + target.device.reserved_bytes();
    return core::min(static_cast<int32_t>(shared_budget / bytes), kCtas);
  };
  int32_t rows = config.max_rows();
  while (rows > config.warp_rows() && ctas_with(rows, 1) == 0) rows /= 2;
  // Under `batch_invariant` the price must not depend on the batch's longest sequence.
  const int32_t queries = problem.scheduling.batch_invariant ? rows : problem.batching.max_len_q;
  const int64_t used_rows = core::clamp<int64_t>(int64_t{problem.shape.gqa_ratio()} * queries, 1, rows);
  // While one CTA starts or ends an item another must keep the SM busy, so CTAs come before stages.
  const int32_t ctas = ctas_with(used_rows, 1);
  if (ctas == 0) return;
  // Turing's copies are synchronous, so a second stage gains it nothing.
  int32_t stages = target.device.compute_capability < 80 ? 1 : kMaxStages;
  while (stages > 1 && ctas_with(used_rows, stages) < ctas) --stages;
  offers.add({.dispatch = plan::Dispatch::kChains,
              .rows = rows,
              .row_step = core::max(config.max_rows() / config.subtiles(), config.warp_rows()),
              .tile_keys = config.tile_keys(),
              .dim = config.is_mla() ? config.dim + config.key_dim() : config.dim,
              .dim_v = config.dim,
              // CTAs spread over all SMs, so only launching fewer of them leaves some SMs free.
              .ctas_per_sm = problem.scheduling.sm_margin != 0 ? 1 : ctas,
              .tiles_in_flight = static_cast<float>(stages) - 0.3F,
              .efficiency = target.machine.mma_sync_share * efficiency_of(config),
              .item_time = 3,
              .start_time = 0},
             {.launch = launch, .instance = &instance, .name = instance.name, .stages = stages});
}

}  // namespace

std::string name_of(const Config& config) {
  return core::concat(
      config.is_mla() ? "mla " : "decode ", core::name_of(config.type), " dim ", config.dim,
      config.m_tiles > 1 ? core::concat(" rows ", config.max_rows()) : "",
      config.channel_warps() == 1 && config.key_warps < kWarps ? core::concat(" subtile ", config.subtile_keys()) : "",
      config.fp8_cache ? " fp8 cache" : "", config.kind == Kind::kGeneral ? " general" : "");
}

void offer(const core::Problem& problem, const gpu::Target& target, std::span<const Instance> instances,
           size_t shared_budget, gpu::Offers& offers) {
  const Kind wanted = kind_for(problem);
  const Config* first = nullptr;
  for (const Instance& instance : instances) {
    const Config& config = instance.config;
    const bool can_run = config.fp8_cache == core::is_fp8(problem.v.dtype) &&
                         config.dim >= core::max(problem.shape.dim, problem.shape.dim_v) &&
                         (config.kind == wanted || (config.kind == Kind::kGeneral && wanted == Kind::kPlain));
    if (!can_run || (first != nullptr && (config.dim != first->dim || config.kind != first->kind))) continue;
    first = &config;
    offer_instance(problem, target, instance, shared_budget, offers);
  }
  if (first == nullptr) gpu::refuse_in_sample_build();
}

}  // namespace heedful::decode
