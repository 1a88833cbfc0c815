#include "cuda/sparse/launch.hpp"

#include <numeric>

#include "core/sparsity.hpp"
#include "cuda/decode/launch.hpp"

namespace heedful::sparse {
namespace {

int32_t scale_bytes(const core::Problem& problem, const Config& config, int32_t stages) {
  return core::is_records(problem.v.dtype) ? stages * config.tile_keys() * kScaleBytes : 0;
}

// A union may hold two lists' worth of entries. With more, most of a tile's rows would be masked.
int32_t union_capacity(const core::Problem& problem) {
  const int32_t width = problem.sparsity->lists.width;
  return width > kMaxUnionEntries || problem.sparsity->extra ? 0 : core::min(2 * width, kMaxUnionEntries);
}

int32_t union_bytes(int32_t capacity) { return capacity * static_cast<int32_t>(sizeof(uint32_t)); }

void launch(const gpu::Launch& launch) {
  const Instance& instance = launch.instance<Config>();
  const Config& config = instance.config;
  const core::Problem& given = launch.given;
  const int32_t stages = launch.offer.stages;
  const int32_t rows = decode::item_rows(launch.list.tiling);
  const bool shares = core::has_lists(given) && rows > launch.call.packing().heads;
  const int32_t state_offset = config.shared_bytes(rows, stages);
  const Parameters parameters{{stages, config.query_bytes(rows), call_with_rotary(launch)},
                              Call::of(given),
                              state_offset,
                              state_offset + kStateBytes + scale_bytes(given, config, stages),
                              shares ? union_capacity(given) : 0};
  gpu::Grid grid = launch.grid;
  grid.shared_bytes = parameters.union_offset + union_bytes(parameters.union_capacity);
  gpu::launch(instance.kernel, grid, launch.execution, parameters);
}

std::optional<decode::Fit> fit(const core::Problem& problem, const gpu::Target& target, const Config& config,
                               size_t shared_budget) {
  // Turing has one stage, and no room to spare for another's scales.
  const int32_t stages = target.device.compute_capability < 80 ? 1 : decode::kMaxStages;
  const auto fit_beside = [&](int32_t capacity) {
    return decode::fit(problem, target, config, shared_budget,
                       kStateBytes + scale_bytes(problem, config, stages) + union_bytes(capacity));
  };
  std::optional<decode::Fit> alone = fit_beside(0);
  if (!alone) return alone;
  if (!core::has_lists(problem)) {
    alone->shape.heads = heads_for_mask(problem, alone->shape.rows);
    alone->shape.skips_tiles = problem.sparsity != nullptr;
    return alone;
  }
  const int32_t heads = plan::largest_divisor(problem.shape.gqa_ratio(), alone->shape.rows);
  const bool has_neighbours = problem.batching.max_len_q > 1 || problem.scheduling.batch_invariant;
  std::optional<decode::Fit> shared = fit_beside(union_capacity(problem));
  if (has_neighbours && union_capacity(problem) != 0 && shared && shared->shape.rows >= 2 * heads) {
    shared->shape.heads = heads;
    shared->shape.rows = heads * core::min(shared->shape.rows / heads, kMaxSharers);
    return shared;
  }
  alone->shape.rows = alone->shape.heads = heads;
  return alone;
}

}  // namespace

std::string name_of(const Config& config) { return "sparse " + decode::name_of(config); }

int32_t heads_for_mask(const core::Problem& problem, int32_t rows) {
  const core::BlockMask* const mask = core::block_mask_of(problem);
  if (mask == nullptr) return 0;
  return mask->varies_by_head() ? 1 : std::gcd(problem.shape.gqa_ratio(), rows);
}

bool fits_squares(const core::Problem& problem, int32_t rows, int32_t m_tiles, int32_t tile_keys) {
  const core::BlockMask* const mask = core::block_mask_of(problem);
  if (mask == nullptr) return true;
  const int32_t queries = m_tiles * rows / heads_for_mask(problem, rows);
  return core::max(queries, tile_keys) <= mask->block_size;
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
