// The mma.sync kernel, for prefill, decode and MLA on GPUs without wgmma. There is no warp specialisation: a CTA's four
// warps load and compute one item together, and two CTAs on an SM hide each other's waits.
#pragma once

#include "cuda/common/list_partials.cuh"
#include "cuda/sm80/pipelines.cuh"

namespace heedful::sm80 {

// One thread takes the next item of the CTA's stream-K range, and describes it in shared memory.
template <Config kConfig>
HEEDFUL_DEVICE void make_item(const Parameters& parameters, Shared<kConfig>& shared) {
  const gpu::DecodeCall& call = parameters.call;
  const core::Problem& problem = call.problem;
  const core::WorkItem& work = shared.item.work;
  shared.walk.template make_next_item<kConfig.tile_keys()>(call, shared.range, 1, shared.item);
  if (work.sequence == gpu::DecodeItem::kNoMore) return;
  shared.scale = tile::ScoreScale::of(problem, work);
  shared.has_terms = core::needs_general_kernel(problem) || shared.scale.factor != 1.0F;
  if constexpr (kConfig.role == Role::kPrefill) {
    shared.first_window = core::first_window_of(work, problem.rules);
    const core::TiledRange& window = work.tiles.window;
    shared.strided_tiles = parameters.rows_evenly_spaced
                               ? window.within(window.keys, work.tiles.sinks.tiles, kConfig.tile_keys())
                               : core::TileRange{};
    const int64_t first_slot =
        int64_t{work.slots.start} + work.leftpad + window.origin - (work.tiles.sinks.tiles * kConfig.tile_keys());
    shared.first_keys = static_cast<const char*>(problem.k.row(work.slots.outer, first_slot, work.kv_head));
    shared.first_values = static_cast<const char*>(problem.v.row(work.slots.outer, first_slot, work.kv_head));
  }
  if (lists_partials(kConfig.role) && parameters.partials != nullptr) {
    gpu::list_partial(*parameters.partials, call, shared.range, shared.item);
  }
  if (!shared.item.split.is_whole()) shared.split_group = shared.range.split_group_of(call, shared.item);
}

template <Config kConfig>
HEEDFUL_DEVICE void attend(const Parameters& parameters, Shared<kConfig>& shared, int warp) {
  const gpu::DecodeCall& call = parameters.call;
  gpu::DecodeItem& item = shared.item;
  load_queries<kConfig, false>(shared.queries(), call, item.work);
  if constexpr (kConfig.role == Role::kLatent) load_queries<kConfig, true>(shared.latent_queries(), call, item.work);
  gpu::fill_empty_rows(call, item, {warp, kWarps});
  if (gpu::has_bad_lookups(call, item, all_threads())) item.work.poisoned = 1;
  __syncwarp();

  Attention<kConfig> attention(parameters, shared, warp);
  if constexpr (kConfig.role == Role::kPrefill) {
    attend_alternating(attention, parameters, shared, warp);
  } else {
    attend_multistage(attention, parameters, shared, warp);
  }
  arch::cp_async_wait_all();
  __syncthreads();
  attention.finish();
}

// The CTA that writes the last partial of a split group combines them all.
template <Config kConfig>
HEEDFUL_DEVICE void combine_if_last(const Parameters& parameters, Shared<kConfig>& shared, int warp) {
  const plan::SplitGroup& split_group = shared.split_group;
  const bool is_last = is_counter_thread() && parameters.counters[split_group.counter].draw(
                                                  split_group.splits, parameters.call.errors) == split_group.splits - 1;
  if (__syncthreads_or(is_last) == 0) return;
  gpu::Combiner<arch::kWarpThreads, 1, false, 34>(parameters.call, shared.item.work, split_group).run({warp, kWarps});
}

template <Config kConfig>
HEEDFUL_DEVICE void run_cta(const Parameters& parameters) {
  const gpu::DecodeCall& call = parameters.call;
  auto& shared = arch::dynamic_shared<Shared<kConfig>>();
  plan::BlockPlace place{static_cast<int32_t>(blockIdx.x), static_cast<int32_t>(blockIdx.y)};
  if constexpr (kConfig.role == Role::kPrefill) {
    place = parameters.order.place((blockIdx.y * gridDim.x) + blockIdx.x, gridDim.x, gridDim.y);
  }
  shared.range.template find<kWarps, kConfig.tile_keys()>(call, shared.results, place.block);
  if (threadIdx.x == 0) {
    shared.walk = gpu::RangeWalk::along(shared.range, place.head_group);
    if (lists_partials(kConfig.role) && parameters.partials != nullptr) {
      gpu::start_partial_list(*parameters.partials, call, shared.range, place.head_group, place.block);
    }
  }
  if (!lists_partials(kConfig.role) && is_counter_thread()) shared.range.start_time = arch::nanoseconds();
  const int warp = arch::warp();
  while (true) {
    if (threadIdx.x == 0) make_item(parameters, shared);
    __syncthreads();
    if (shared.item.work.sequence == gpu::DecodeItem::kNoMore) return;
    attend(parameters, shared, warp);
    if (!lists_partials(kConfig.role) && !shared.item.split.is_whole()) combine_if_last(parameters, shared, warp);
    __syncthreads();
  }
}

// nvcc cannot launch a kernel whose template argument is a struct.
template <Generation kGeneration, core::DType kType, size_t kIndex>
__global__ void __launch_bounds__(kThreads, kMaxCtas) kernel(const __grid_constant__ Parameters parameters) {
  constexpr Config kConfig = configs<kGeneration>(kType)[kIndex];
  arch::prefetch_parameters<kThreads>(parameters);
  run_cta<kConfig>(gpu::as_plain_step_if<kConfig.is_plain_step()>(parameters, kConfig.step_types()));
}

template <Generation kGeneration, core::DType kType>
std::span<const Instance> instances() {
  constexpr bool kSampled = kGeneration == Generation::kTuring || kType == core::DType::kBFloat16;
  static const auto list = gpu::list_instances<Instance, kSampled, configs<kGeneration>(kType).size()>(
      []<size_t kIndex>(std::index_sequence<kIndex>) {
        constexpr Config kConfig = configs<kGeneration>(kType)[kIndex];
        const auto* const entry = reinterpret_cast<const void*>(kernel<kGeneration, kType, kIndex>);
        return Instance{kConfig, name_of(kConfig), {entry, kThreads, sizeof(Shared<kConfig>)}};
      });
  return list;
}

}  // namespace heedful::sm80
