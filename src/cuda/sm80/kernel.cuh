// The mma.sync kernel, for prefill, decode and MLA on GPUs without wgmma. Its four warps keep in step, and several
// blocks on a multiprocessor hide each other's waits.
#pragma once

#include "cuda/common/list_parts.cuh"
#include "cuda/sm80/attention.cuh"

namespace heedful::sm80 {

// For one thread.
template <Config kConfig>
HEEDFUL_DEVICE void cut_item(const Parameters& parameters, Shared<kConfig>& shared) {
  const gpu::DecodeCall& call = parameters.call;
  const core::Scoring& scoring = call.problem.scoring;
  shared.walk.template cut_next<kConfig.tile_keys()>(call, shared.stretch, 1, shared.item);
  if (shared.item.work.sequence == gpu::DecodeItem::kNoMore) return;
  shared.scale = tile::ScoreScale::of(call.problem, shared.item.work);
  shared.has_terms = core::changes_scores(scoring) || scoring.mask || scoring.tree_mask || shared.scale.factor != 1.0F;
  const core::WorkItem& work = shared.item.work;
  const core::Problem& problem = call.problem;
  shared.first_window = core::sliding_window(
      problem.rules, core::query_position(problem.rules, work.first_query, work.len_q, work.len_k), work.len_k);
  const int64_t first_slot = int64_t{work.slots.start} + work.leftpad + work.tiles.window.origin -
                             (work.tiles.sinks.tiles * kConfig.tile_keys());
  shared.first_keys = static_cast<const char*>(problem.k.row(work.slots.outer, first_slot, work.kv_head));
  shared.first_values = static_cast<const char*>(problem.v.row(work.slots.outer, first_slot, work.kv_head));
  if (parameters.parts != nullptr) shared.slot = gpu::list_part(*parameters.parts, call, shared.stretch, shared.item);
}

template <Config kConfig>
HEEDFUL_DEVICE void run_block(const Parameters& parameters) {
  const gpu::DecodeCall& call = parameters.call;
  auto& shared = arch::dynamic_shared<Shared<kConfig>>();
  shared.stretch.template find<kWarps, kConfig.tile_keys()>(call, shared.results);
  if (threadIdx.x == 0) {
    shared.walk = gpu::StretchWalk::along(shared.stretch);
    if (parameters.parts != nullptr) gpu::start_part_list(*parameters.parts, call, shared.stretch);
  }
  const int warp = arch::warp();
  while (true) {
    if (threadIdx.x == 0) cut_item(parameters, shared);
    __syncthreads();
    if (shared.item.work.sequence == gpu::DecodeItem::kNoMore) return;
    gpu::fill_empty_rows(call, shared.item, {warp, kWarps});
    if (gpu::has_bad_lookups(call, shared.item, all_threads())) shared.item.work.spoiled = 1;
    __syncwarp();
    Attention<kConfig>(parameters, shared, warp).run();
    __syncthreads();
  }
}

// nvcc cannot launch a kernel whose template argument is a struct.
template <core::DType kType, size_t kIndex>
__global__ void __launch_bounds__(kThreads, configs(kType)[kIndex].most_blocks())
    kernel(const __grid_constant__ Parameters parameters) {
  run_block<configs(kType)[kIndex]>(parameters);
}

template <core::DType kType>
std::span<const Instance> instances() {
  static const auto list = gpu::list_instances<Instance, kType == core::DType::kBFloat16, configs(kType).size()>(
      []<size_t kIndex>(std::index_sequence<kIndex>) {
        constexpr Config kConfig = configs(kType)[kIndex];
        static_assert(sizeof(Shared<kConfig>) <= kMostSharedBytes);
        return Instance{kConfig,
                        name_of(kConfig),
                        {reinterpret_cast<const void*>(kernel<kType, kIndex>), kThreads, sizeof(Shared<kConfig>)}};
      });
  return list;
}

}  // namespace heedful::sm80
