// Blackwell's warp-specialised MLA decode kernel: a persistent cluster of two CTAs on every two SMs. See
// docs/blackwell.md.
//
//   tensor cores    QK(n+1) ....  PV(n) ......  QK(n+2) ....  PV(n+1) ....
//   softmax warps                 exp(n+1) ...  store P, and rescale the accumulator if needed
#pragma once

#include "cuda/sm100/mma_warp.cuh"
#include "cuda/sm100/producer.cuh"
#include "cuda/sm100/scheduler_warp.cuh"
#include "cuda/sm100/softmax_warp.cuh"

namespace heedful::sm100 {

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Parameters parameters) {
  auto& shared = arch::dynamic_shared<Shared<kType>>();
  const int warp = arch::warp();
  if (threadIdx.x == 0) shared.init(parameters.loading);
  if (threadIdx.x == kThreads - 1 && parameters.loading == Loading::kTma) {
    arch::prefetch_tensor_map(parameters.latent_map.map);
    arch::prefetch_tensor_map(parameters.rope_map.map);
  }
  arch::cluster_sync();
  arch::pdl_wait();  // the kernel ahead may still need the tensor memory
  __syncwarp();
  if (warp == kMmaWarp) arch::allocate_tensor_memory(shared.tensor_memory);
  arch::fence_tensor_work_before_sync();
  __syncthreads();
  arch::fence_tensor_work_after_sync();
  // If the next kernel started any sooner, it could take the tensor memory and then wait for this one.
  arch::pdl_launch_dependents();

  if (warp < kSoftmaxWarps) {
    SoftmaxWarp<kType>(parameters, shared, warp).run();
  } else if (warp == kMmaWarp) {
    MmaWarp<kType>(parameters, shared).run();
  } else if (warp == kRopeWarp) {
    Producer<kType, Ropes>(parameters, shared, 0).run();
  } else if (warp < kSchedulerWarp) {
    Producer<kType, Subtile>(parameters, shared, warp - kFirstQuarterWarp).run();
  } else {
    SchedulerWarp<kType>(parameters, shared).run();
  }

  // Each CTA's memory must outlive the other's use of it.
  arch::fence_tensor_work_before_sync();
  arch::cluster_sync();
  arch::fence_tensor_work_after_sync();
  __syncwarp();
  if (warp == kMmaWarp) arch::free_tensor_memory(shared.tensor_memory);
}

template <DType kType>
std::span<const Instance> instances() {
  static_assert(sizeof(Shared<kType>) <= kMaxSharedBytes);
  // FP16 has the same body as BF16.
  static const auto list =
      gpu::list_instances<Instance, kType != DType::kFloat16, 1>([]<size_t kIndex>(std::index_sequence<kIndex>) {
        // The type depends on kIndex, or a sample build that leaves this kernel out would still compile it.
        constexpr DType kBuilt = std::array<DType, 1>{kType}[kIndex];
        return Instance{kType,
                        core::concat("mla 2-CTA ", core::is_fp8(kType) ? "fp8" : core::name_of(kType)),
                        {reinterpret_cast<const void*>(kernel<kBuilt>), kThreads, sizeof(Shared<kType>)}};
      });
  return list;
}

}  // namespace heedful::sm100
