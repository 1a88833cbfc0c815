// The Hopper MLA kernel for up to 16 rows: one persistent block per multiprocessor, whose warps use mma.sync.
//
//   loader -> scorers -> summers
//
// Its tiles are a quarter of the other kernel's, so it starts and ends sooner, and cuts the keys more evenly.
#pragma once

#include "cuda/pipeline/first_item.cuh"
#include "cuda/sm90/slim_mla/loader.cuh"
#include "cuda/sm90/slim_mla/scorer.cuh"
#include "cuda/sm90/slim_mla/scout.cuh"
#include "cuda/sm90/slim_mla/summer.cuh"

namespace heedful::sm90::slim_mla {

// For the item warps.
template <core::DType kType>
HEEDFUL_DEVICE void attend(const Parameters& parameters, const gpu::DecodeCall& call, Shared& shared, int warp) {
  if (threadIdx.x == (kLoaderWarp * arch::kWarpThreads) - 1) shared.init();
  // The channels past the rope's dim stay zero for good.
  if (threadIdx.x < sizeof(shared.q_rope) / sizeof(uint4))
    reinterpret_cast<uint4*>(shared.q_rope.bytes)[threadIdx.x] = {};
  const auto cut = [&](gpu::DecodeItem& item) { shared.cut_next(call, parameters.key_grid, item); };
  publish_first_item<kItemWarps, kTileKeys>(call, shared, shared.shares, cut, [&](const gpu::DecodeItem& guess) {
    if (warp != kLoaderWarp) return;
    send_scout(shared, guess);
    // The pages then travel with the lengths.
    arch::wait_for_earlier_kernels();
    prefetch_first_pages(call, guess);
  });
  if (warp == kLoaderWarp) {
    Loader<kType>(parameters, call, shared).run();
  } else if (warp < kSummerWarps) {
    Summer<kType>(parameters, call, shared, warp).run();
  } else {
    Scorer<kType>(call, shared, warp - kSummerWarps).run();
  }
}

template <Config kConfig>
HEEDFUL_DEVICE void run_block(const Parameters& parameters) {
  auto& shared = arch::dynamic_shared<Shared>();
  const gpu::DecodeCall& call = gpu::as_plain_step_if<kConfig.plain_step>(parameters.call, kConfig.step_types());
  arch::let_next_kernel_start();
  arch::prefetch_parameters<kThreads>(parameters);
  const int warp = arch::warp();
  if (warp < kItemWarps) {
    attend<kConfig.type>(parameters, call, shared, warp);
  } else if (warp == kScoutWarp) {
    if (arch::elect_one()) {
      arch::prefetch_tensor_map(parameters.latent_map.map);
      arch::prefetch_tensor_map(parameters.rope_map.map);
    }
    __syncwarp();
    if (guesses_first_item<kItemWarps>(call)) scout<kConfig.type>(parameters, call, shared);
  }
  arch::named_barrier_sync(kEndBarrier, kThreads);
  shared.own_parts.merge<kWarps>(parameters.counters, call);
}

// nvcc cannot launch a kernel whose template argument is a struct.
template <core::DType kType, size_t kIndex>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Parameters parameters) {
  run_block<configs(kType)[kIndex]>(parameters);
}

template <core::DType kType>
std::span<const Instance> instances() {
  static_assert(sizeof(Shared) <= kMostSharedBytes);
  static const auto list = gpu::list_instances<Instance, kType == core::DType::kFloat16, configs(kType).size()>(
      []<size_t kIndex>(std::index_sequence<kIndex>) {
        constexpr Config kConfig = configs(kType)[kIndex];
        return Instance{kConfig,
                        name_of(kConfig),
                        {reinterpret_cast<const void*>(kernel<kType, kIndex>), kThreads, sizeof(Shared)}};
      });
  return list;
}

}  // namespace heedful::sm90::slim_mla
