// Runs plan/planner.hpp on one CTA.
#include "cuda/arch/memory.cuh"
#include "cuda/common/operations.hpp"
#include "cuda/common/record_fault.cuh"
#include "cuda/runtime.hpp"
#include "plan/planner.hpp"

namespace heedful::gpu {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * arch::kWarpThreads;

struct Parameters {
  plan::PlanRequest request;
  core::Fault* errors;
  core::Problem problem;
};

struct Shared {
  plan::PlannerScratch scratch;
  int64_t warp_sums[kWarps];
};

struct CtaTeam {
  int64_t* warp_sums;

  // The next kernel's launch evicts this one's code, so it starts no earlier than it must to be ready in time.
  static HEEDFUL_DEVICE void pass_halfway() { arch::pdl_launch_dependents(); }
  template <class Work>
  HEEDFUL_DEVICE void each(int64_t count, Work work) const {
#pragma unroll 1
    for (int64_t index = threadIdx.x; index < count; index += kThreads) work(static_cast<int32_t>(index));
    __syncthreads();
  }

  template <class ValueOf, class Store>
  HEEDFUL_DEVICE int64_t scan(int64_t count, ValueOf value_of, Store store) const {
    const int warp = static_cast<int>(threadIdx.x / arch::kWarpThreads);
    int64_t total = 0;
#pragma unroll 1
    for (int64_t first = 0; first < count; first += kThreads) {
      const int64_t index = first + threadIdx.x;
      const int64_t own = index < count ? value_of(static_cast<int32_t>(index)) : 0;
      const int64_t through = arch::inclusive_sum(own);
      if (arch::lane() == arch::kWarpThreads - 1) warp_sums[warp] = through;
      __syncthreads();
      int64_t before = total + through - own;
      const auto warps =
          static_cast<int>(core::min<int64_t>(core::ceil_div<int64_t>(count - first, arch::kWarpThreads), kWarps));
#pragma unroll 1
      for (int other = 0; other < warps; ++other) {
        before += other < warp ? warp_sums[other] : 0;
        total += warp_sums[other];
      }
      if (index < count) store(static_cast<int32_t>(index), before);
      __syncthreads();
    }
    return total;
  }

  template <class Number>
  HEEDFUL_DEVICE Number add(Number& total, Number term) const {
    return atomicAdd(&total, term);
  }
  HEEDFUL_DEVICE int32_t claim(int32_t& slot, int32_t value) const { return atomicCAS(&slot, plan::kNone, value); }
  HEEDFUL_DEVICE void raise(int32_t& maximum, int32_t value) const { atomicMax(&maximum, value); }
  HEEDFUL_DEVICE void lower(int32_t& minimum, int32_t value) const { atomicMin(&minimum, value); }
};

template <bool kShares>
__global__ void __launch_bounds__(kThreads, 1) make_plan_kernel(const __grid_constant__ Parameters parameters) {
  auto& shared = arch::dynamic_shared<Shared>();
  arch::pdl_wait();
  if (parameters.request.memory.header == nullptr) {  // A uniform batch has no tasks, and shares nothing.
    if (threadIdx.x == 0) *parameters.request.shared_keys = 0;
    return;
  }
  CtaTeam team{shared.warp_sums};
  plan::Planner<CtaTeam, kShares>(team, parameters.problem, parameters.request, shared.scratch)
      .run(has_bad_offsets(parameters.problem.batching, parameters.errors));
}

static_assert(sizeof(Shared) <= 64 * 1024, "Turing has no more");
template <bool kShares>
const Kernel kKernel{reinterpret_cast<const void*>(make_plan_kernel<kShares>), kThreads, sizeof(Shared)};

}  // namespace

void make_plan(const core::Problem& problem, const plan::PlanRequest& request, const core::Execution& execution) {
  launch(request.seeks_prefixes ? kKernel<true> : kKernel<false>, {}, execution,
         Parameters{request, execution.errors, problem});
}

}  // namespace heedful::gpu
