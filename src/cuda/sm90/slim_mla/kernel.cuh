// The Hopper MLA decode kernel for up to 16 rows: one persistent CTA per SM, whose warps use mma.sync.
//
//   producer warp -> three QK warps -> four PV warps
//
// Its tiles are a quarter of the 64-row kernel's (../mla), so it starts and ends sooner, and splits the keys more
// evenly.
#pragma once

#include "cuda/sm90/slim_mla/producer.cuh"
#include "cuda/sm90/slim_mla/pv_warp.cuh"
#include "cuda/sm90/slim_mla/qk_warp.cuh"

namespace heedful::sm90::slim_mla {

template <core::DType kType>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Parameters parameters) {
  auto& shared = arch::dynamic_shared<Shared>();
  arch::prefetch_parameters<kThreads>(parameters);
  if (threadIdx.x == kThreads - 1) {
    shared.init();
    arch::prefetch_tensor_map(parameters.latent_map.map);
    arch::prefetch_tensor_map(parameters.rope_map.map);
  }
  // Q's channels past the RoPE dim are zeroed once, and never written again.
  if (threadIdx.x < sizeof(shared.q_rope) / sizeof(uint4))
    reinterpret_cast<uint4*>(shared.q_rope.bytes)[threadIdx.x] = {};
  shared.items.publish_first<kTileKeys>(parameters.call, parameters.key_grid);
  const int warp = arch::warp();
  if (warp == kProducerWarp) {
    Producer<kType>(parameters, shared).run();
  } else if (warp < kPvWarps) {
    PvWarp<kType>(parameters.call, shared, warp).run();
  } else {
    QkWarp<kType>(parameters.call, shared, warp - kPvWarps).run();
  }
  gpu::outlast_predecessor();
}

template <core::DType kType>
std::span<const Instance> instances() {
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  static const auto list =
      gpu::list_instances<Instance, kType == core::DType::kFloat16, 1>([]<size_t kIndex>(std::index_sequence<kIndex>) {
        // The type depends on kIndex, or a sample build that leaves this kernel out would still compile it.
        constexpr core::DType kBuilt = std::array<core::DType, 1>{kType}[kIndex];
        return Instance{kType,
                        core::concat("slim mla ", core::name_of(kType)),
                        {reinterpret_cast<const void*>(kernel<kBuilt>), kThreads, sizeof(Shared)}};
      });
  return list;
}

}  // namespace heedful::sm90::slim_mla
