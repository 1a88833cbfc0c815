// The sparse kernel of every GPU family: the decode kernel's main loop, on the keys that ranges, a block mask or lists
// choose. It also reads records.
#pragma once

#include "cuda/decode/mainloop.cuh"
#include "cuda/sparse/launch.hpp"
#include "cuda/sparse/loads.cuh"

namespace heedful::sparse {

template <Config kConfig>
HEEDFUL_DEVICE void run_pass(const Parameters& parameters, ItemState& state, int warp) {
  if constexpr (kConfig.m_tiles > 1) {
    // A lone query with few heads would leave the second M tile empty.
    constexpr Config kNarrow{kConfig.type, kConfig.fp8_cache, kConfig.dim, kConfig.kind};
    if (gpu::count_live_rows(state.pass, parameters.call.packing()) <= kNarrow.max_rows()) {
      return run_pass<kNarrow>(parameters, state, warp);
    }
  }
  decode::attend<Loader<kConfig>>(parameters, decode::Shared<kConfig>(parameters), state.pass, warp);
}

template <Config kConfig>
HEEDFUL_DEVICE void attend(const Parameters& parameters, ItemState& state, int warp) {
  constexpr int kTileKeys = kConfig.tile_keys();
  const bool has_lists = parameters.sparsity.has_lists();
  const int32_t queries = min(state.item.len_q - state.item.first_query, parameters.call.packing().queries);
  if (has_lists) state.listed.resolve<kThreads>(parameters, parameters.call.errors, state.item.sequence);
#pragma unroll 1
  for (int32_t first = 0; first < queries;) {
    if (threadIdx.x == 0) {
      state.pass = state.item;
      if (has_lists) {
        state.listed.begin<kTileKeys>(parameters, parameters.call.errors, state.pass, first, queries);
      } else {
        state.squares = gpu::ItemSquares::of(state.item, parameters.sparsity.block_mask);
      }
    }
    if (!has_lists && warp == 0) {
      __syncwarp();
      gpu::VisitedTiles(parameters.sparsity, state.squares).narrow<kTileKeys>(state.pass, parameters.call, queries);
    }
    __syncthreads();
    run_pass<kConfig>(parameters, state, warp);
    first += has_lists ? state.listed.queries() : queries;
    __syncthreads();
  }
}

template <int kTarget, core::DType kType, size_t kIndex>
inline constexpr Config kConfigAt = configs<kTarget, kType>()[kIndex];

// nvcc cannot launch a kernel whose template argument is a struct.
template <int kTarget, core::DType kType, size_t kIndex>
__global__ void __launch_bounds__(kThreads, 2) kernel(const __grid_constant__ Parameters parameters) {
  constexpr Config kConfig = kConfigAt<kTarget, kType, kIndex>;
  ItemState& state = ItemState::of<kConfig>(parameters);
  gpu::wait_for_inputs(parameters.call);
  const int warp = arch::warp();
  if (threadIdx.x == 0) state.listed.forget_sequence();
  for (auto cursor = gpu::ChainCursor<>::start();;) {
    if (warp == 0) cursor.template make_next<kConfig.tile_keys()>(state.item, parameters.call, 1, arch::lane() == 0);
    __syncthreads();
    if (state.item.sequence == plan::kNone) break;
    attend<kConfig>(parameters, state, warp);
  }
  gpu::outlast_predecessor();
}

template <int kTarget, core::DType kType>
std::span<const Instance> instances() {
  static const auto list = gpu::list_instances<Instance, true, configs<kTarget, kType>().size()>(
      []<size_t kIndex>(std::index_sequence<kIndex>) {
        constexpr Config kConfig = kConfigAt<kTarget, kType, kIndex>;
        const auto* const entry = reinterpret_cast<const void*>(kernel<kTarget, kType, kIndex>);
        constexpr size_t kMostBytes = shared_bytes(kConfig, kConfig.max_rows(), decode::kMaxStages);
        return Instance{kConfig, sparse::name_of(kConfig), {entry, kThreads, kMostBytes}};
      });
  return list;
}

}  // namespace heedful::sparse
