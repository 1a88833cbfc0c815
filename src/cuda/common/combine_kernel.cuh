// The split-KV combine kernel of combine_kernel.hpp. FP32 and FP16 partials each have a source file, which is built for
// the GPUs that write them.
#pragma once

#include "cuda/common/combine_kernel.hpp"
#include "cuda/common/partials.cuh"
#include "cuda/common/plain_step.hpp"

namespace heedful::gpu {
namespace combining {

inline constexpr int kThreads = 256;
inline constexpr int kCtasPerPartial = 2;
inline constexpr int kWarps = kThreads / arch::kWarpThreads;

struct Parameters {
  PartialList* list;
  DecodeCall call;
};

HEEDFUL_RULE constexpr StepTypes step_types(core::DType type) {
  return {type, false, kMaxRopeChannels, kMaxLatentChannels};
}

// A kType other than kAbsent makes an instance for a plain step (plain_step.hpp). FP32 partials would spill registers
// with two CTAs per SM.
template <core::DType kType, bool kFp16>
__global__ void __launch_bounds__(kThreads, kFp16 ? kCtasPerPartial : 1)
    combine_kernel(const __grid_constant__ Parameters parameters) {
  const DecodeCall& call = as_plain_step_if<kType != core::DType::kAbsent>(parameters.call, step_types(kType));
  arch::pdl_launch_dependents();
  arch::prefetch_parameters<kThreads>(parameters);
  arch::pdl_wait();
  const uint32_t first = blockIdx.x + (threadIdx.x % 2 * gridDim.x);  // a CTA usually has two partials
  arch::prefetch_line(&parameters.list->at(first));
  // A slice may keep only a few warps busy, so the two CTAs that share it alternate in having the first warps.
#pragma unroll 1
  for (uint32_t partial = blockIdx.x, iteration = blockIdx.y; partial < parameters.list->count;
       partial += gridDim.x, ++iteration) {
    const auto warp = static_cast<int>((iteration % kCtasPerPartial * kWarps) + arch::warp());
    const ListedPartial& listed = parameters.list->at(partial);
    if (listed.split_group.splits < 2) continue;
    const core::Slice slice =
        slice_of_warp({listed.split_group.own, listed.split_group.splits}, {warp, kCtasPerPartial * kWarps});
    combine_slice<kFp16>(call, listed, slice);
  }
}

template <core::DType kType, bool kFp16>
inline const Kernel kKernel{reinterpret_cast<const void*>(combine_kernel<kType, kFp16>), kThreads, 0};

template <bool kFp16>
const Kernel& kernel_for(const DecodeCall& call) {
  using enum core::DType;
  if (is_plain_step(call, step_types(kBFloat16))) return kKernel<kBFloat16, kFp16>;
  return is_plain_step(call, step_types(kFloat16)) ? kKernel<kFloat16, kFp16> : kKernel<kAbsent, kFp16>;
}

}  // namespace combining

template <bool kFp16>
void combine_partials(const DecodeCall& call, PartialList* list, int32_t max_partials,
                      const core::Execution& execution) {
  if (list == nullptr) return;
  const int32_t attention_ctas = call.schedule.head_group_ctas * call.schedule.ranges;
  const bool keeps_margin = call.problem.scheduling.sm_margin != 0;
  const int32_t ctas =
      core::clamp(keeps_margin ? attention_ctas / combining::kCtasPerPartial : attention_ctas, 1, max_partials);
  const Grid grid{
      .ctas = static_cast<uint32_t>(ctas), .rows = combining::kCtasPerPartial, .uses_pdl = call.grid().uses_pdl};
  launch(combining::kernel_for<kFp16>(call), grid, execution, combining::Parameters{list, call});
}

}  // namespace heedful::gpu
