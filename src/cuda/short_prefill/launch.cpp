#include "cuda/short_prefill/launch.hpp"

#include "core/score_options.hpp"
#include "plan/memory.hpp"

namespace heedful::short_prefill {
namespace {

constexpr float kItemTime = 1.8F;
constexpr float kRoundTime = 0.7F;  // to load an M tile, and to normalise and store it

int32_t tiles_of(const core::Problem& problem, const Config& config) {
  return core::max(core::ceil_div(problem.batching.max_len_k, config.tile_keys), 1);
}

// Only half of L2 counts, since an SM reaches the far half through a copy in the near one.
bool output_fits_l2(const core::Problem& problem, const gpu::Device& device) {
  const int64_t rows = int64_t{problem.out.outers} * problem.out.tokens * problem.shape.heads;
  return static_cast<size_t>(rows) * problem.shape.dim_v * sizeof(uint16_t) <= device.l2_bytes / 2;
}

void launch(const gpu::Launch& launch) {
  const Instance& instance = launch.instance<Config>();
  const core::Problem& problem = launch.call.problem;
  const plan::Tiling& tiling = launch.list.tiling;
  const int32_t warpgroups = launch.offer.warpgroups;
  gpu::Grid grid = launch.grid;
  // A batch of no sequences can still have rows.
  const int64_t blocks = core::max<int64_t>(plan::max_blocks(problem.batching, tiling.block_queries), 1);
  grid.ctas = static_cast<uint32_t>(blocks * tiling.groups.value());
  grid.threads = warpgroups * kWarpgroupThreads;
  const int32_t tiles = tiles_of(problem, instance.config);
  const int32_t rounds = core::ceil_div(tiling.block_queries, warpgroups * kMTileRows);
  grid.shared_bytes = static_cast<uint32_t>(instance.config.shared_bytes(tiles, warpgroups, rounds));
  gpu::launch(instance.kernel, grid, launch.execution,
              Parameters{tiles, output_fits_l2(problem, gpu::devices().list[launch.execution.device]), launch.call});
}

// A CTA for each item could neither leave SMs free, nor share them with a kernel of steps.
bool can_run(const core::Problem& problem) {
  const core::Batching& batching = problem.batching;
  const core::Scheduling& scheduling = problem.scheduling;
  return problem.sparsity == nullptr && !problem.q_latent && !problem.rotary && batching.page_size == 0 &&
         !core::ScoreOptions::of(problem).breaks_window && core::is_16_bit(problem.q.dtype) &&
         problem.v.dtype == problem.q.dtype && problem.out.dtype == problem.q.dtype &&
         problem.shape.dim % gpu::kVecChannels == 0 && gpu::has_output_in_chunks(problem) && scheduling.splits <= 1 &&
         !scheduling.splits_per_sequence && !scheduling.batch_invariant && scheduling.sm_margin == 0 &&
         (batching.uniform_q() || !batching.seqlens_k);
}

const Instance* least_padded(const core::Problem& problem, std::span<const Instance> instances) {
  const auto padded = [&](const Config& config) {
    return int64_t{tiles_of(problem, config)} * config.tile_keys * config.dim;
  };
  const core::MaskRules& rules = problem.rules;
  const bool needs_terms = core::needs_general_kernel(problem) || rules.is_local() || rules.right != core::kUnbounded;
  const Instance* best = nullptr;
  for (const Instance& instance : instances) {
    const Config& config = instance.config;
    if (config.has_terms != needs_terms || config.dim < core::max(problem.shape.dim, problem.shape.dim_v)) {
      continue;
    }
    if (best == nullptr || padded(config) < padded(best->config)) best = &instance;
  }
  return best;
}

// The share of an SM's peak that an instance reaches, as measured on an H100.
float efficiency_of(const Config& config, const plan::Machine& machine, int32_t sm_warpgroups) {
  const float share = config.uses_wgmma ? 0.6F : 0.65F * machine.mma_sync_share;
  // Fewer warpgroups hide less of each other's waits.
  const float busy = 0.5F + (0.5F * static_cast<float>(sm_warpgroups) / kSmWarpgroups);
  return share * busy * (config.has_terms ? 0.6F : 1.0F);
}

}  // namespace

std::string name_of(const Config& config) {
  return core::concat("short prefill ", core::name_of(config.type), " dim ", config.dim, " tile ", kMTileRows, "x",
                      config.tile_keys, config.has_terms ? " with terms" : "");
}

void offer(const core::Problem& problem, const gpu::Target& target, std::span<const Instance> instances,
           size_t shared_budget, gpu::Offers& offers) {
  const Instance* const instance = can_run(problem) ? least_padded(problem, instances) : nullptr;
  if (instance == nullptr) return;
  const Config& config = instance->config;
  const int32_t tiles = tiles_of(problem, config);
  const int32_t all_m_tiles = core::ceil_div(problem.batching.max_len_q, kMTileRows);

  // Warpgroups share a CTA's keys only where the SM has no room for a copy for each.
  int32_t warpgroups = 0;
  int32_t ctas = 0;
  for (int32_t own = 1; own <= kSmWarpgroups; own *= 2) {
    const size_t bytes = config.shared_bytes(tiles, own, core::ceil_div(all_m_tiles, own));
    const int32_t fit =
        core::min(static_cast<int32_t>(shared_budget / (bytes + target.device.reserved_bytes())), kSmWarpgroups / own);
    if (fit * core::min(own, all_m_tiles) <= ctas * core::min(warpgroups, all_m_tiles)) continue;
    warpgroups = own;
    ctas = fit;
  }
  if (ctas == 0) return;

  for (const int32_t rounds : {1, 2, 3, 4, 6, 8, 12, 16}) {
    const int32_t m_tiles = rounds * warpgroups;
    if (m_tiles * kMTileRows > core::kMaxSlide) return;
    offers.add({.dispatch = plan::Dispatch::kQueue,
                .rows = kMTileRows,
                .m_tiles = m_tiles,
                .idle_saving = 1 / static_cast<float>(m_tiles),
                .heads = 1,
                .tile_keys = config.tile_keys,
                .dim = config.dim,
                .dim_v = config.dim,
                .ctas_per_sm = ctas,
                .can_split = false,
                .tiles_in_flight = static_cast<float>(tiles),
                .efficiency = efficiency_of(config, target.machine, ctas * core::min(warpgroups, all_m_tiles)),
                .item_time = kItemTime + (kRoundTime * static_cast<float>(rounds)),
                .start_time = 0},
               {.launch = launch, .instance = instance, .name = instance->name, .warpgroups = warpgroups});
    if (m_tiles >= all_m_tiles) return;
  }
}

}  // namespace heedful::short_prefill
