#include "cuda/sparse/launch.hpp"

#include <numeric>

#include "core/sparsity.hpp"
#include "cuda/decode/launch.hpp"

namespace heedful::sparse {
namespace {

void launch(const gpu::Launch& launch) {
  const Instance& instance = launch.instance<Config>();
  const Config& config = instance.config;
  const int32_t stages = launch.offer.stages;
  const int32_t rows = decode::item_rows(launch.list.tiling);
  const int32_t tail_offset = config.shared_bytes(rows, stages);
  const Parameters parameters{
      {stages, config.query_bytes(rows), call_with_rotary(launch)}, Call::of(launch), tail_offset};
  gpu::Grid grid = launch.grid;
  grid.shared_bytes = tail_offset + tail_bytes(config, stages, core::is_records(launch.given.v.dtype));
  gpu::launch(instance.kernel, grid, launch.execution, parameters);
}

std::optional<decode::Fit> fit(const core::Problem& problem, const gpu::Target& target, const Config& config,
                               size_t shared_budget) {
  // Turing has one stage, and no room to spare for another's scales.
  const int32_t stages = target.device.compute_capability < 80 ? 1 : decode::kMaxStages;
  std::optional<decode::Fit> found = decode::fit(problem, target, config, shared_budget,
                                                 tail_bytes(config, stages, core::is_records(problem.v.dtype)));
  if (!found) return found;
  plan::KernelShape& shape = found->shape;
  if (core::has_lists(problem)) {
    pack_for_lists(problem, shape);
  } else {
    shape.heads = heads_for_mask(problem, shape.rows);
  }
  return found;
}

}  // namespace

std::string name_of(const Config& config) { return "sparse " + decode::name_of(config); }

void pack_for_lists(const core::Problem& problem, plan::KernelShape& shape) {
  shape.heads = plan::largest_divisor(problem.shape.gqa_ratio(), shape.rows);
  const int32_t sharers = Unions::are_possible(problem) ? kMaxSharers / shape.m_tiles : 1;
  shape.rows = shape.heads * core::min(shape.rows / shape.heads, sharers);
}

int32_t heads_for_mask(const core::Problem& problem, int32_t rows) {
  const core::BlockMask* const mask = core::block_mask_of(problem);
  if (mask == nullptr) return 0;
  return mask->varies_by_head() ? 1 : std::gcd(problem.shape.gqa_ratio(), rows);
}

bool fits_squares(const core::Problem& problem, int32_t rows, int32_t m_tiles, int32_t tile_keys) {
  const core::BlockMask* const mask = core::block_mask_of(problem);
  if (mask == nullptr) return true;
  const int32_t queries = m_tiles * rows / heads_for_mask(problem, rows);
  return mask->block_queries % queries == 0 && tile_keys <= mask->block_size;
}

void offer(const core::Problem& problem, const gpu::Target& target, std::span<const Instance> instances,
           size_t shared_budget, gpu::Offers& offers) {
  const decode::Kind kind = problem.q_latent ? decode::Kind::kMla : decode::Kind::kGeneral;
  for (const Instance& instance : decode::narrowest(problem, instances, kind)) {
    if (const std::optional<decode::Fit> found = fit(problem, target, instance.config, shared_budget)) {
      offers.add(found->shape,
                 {.launch = launch, .instance = &instance, .name = instance.name, .stages = found->stages});
    }
  }
}

}  // namespace heedful::sparse
