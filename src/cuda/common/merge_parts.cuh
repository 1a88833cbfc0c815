// The kernel of merge_parts.hpp. Each form of parts has a source file, built for the GPUs that write it.
#pragma once

#include "cuda/common/merge_parts.hpp"
#include "cuda/common/parts.cuh"
#include "cuda/common/plain_step.hpp"

namespace heedful::gpu {
namespace merging {

inline constexpr int kThreads = 256;
inline constexpr int kSharingBlocks = 2;
inline constexpr int kWarps = kThreads / arch::kWarpThreads;

struct Parameters {
  PartList* list;
  DecodeCall call;
};

HEEDFUL_RULE constexpr StepTypes step_types(core::DType type) {
  return {type, false, kMostRopeChannels, kMostLatentChannels};
}

// With a type, it is for a plain step. Wide parts would spill in the registers of two blocks.
template <core::DType kType, bool kNarrow>
__global__ void __launch_bounds__(kThreads, kNarrow ? kSharingBlocks : 1)
    merge_parts_kernel(const __grid_constant__ Parameters parameters) {
  const DecodeCall& call = as_plain_step_if<kType != core::DType::kAbsent>(parameters.call, step_types(kType));
  arch::let_next_kernel_start();
  arch::prefetch_parameters<kThreads>(parameters);
  arch::wait_for_earlier_kernels();
  const uint32_t first = blockIdx.x + (threadIdx.x % 2 * gridDim.x);  // of the two that there usually are
  arch::prefetch_line(&parameters.list->at(first));
  // A slot may have spans for only a few warps, so the two blocks that share it take turns to have the first.
#pragma unroll 1
  for (uint32_t slot = blockIdx.x, turn = blockIdx.y; slot < parameters.list->slots; slot += gridDim.x, ++turn) {
    const auto warp = static_cast<int>((turn % kSharingBlocks * kWarps) + arch::warp());
    const ListedPart& listed = parameters.list->at(slot);
    if (listed.meeting.parts < 2) continue;
    const core::Share share =
        share_of_warp({listed.meeting.own, listed.meeting.parts}, {warp, kSharingBlocks * kWarps});
    merge_share<kNarrow>(call, listed, share);
  }
}

template <core::DType kType, bool kNarrow>
inline const Kernel kKernel{reinterpret_cast<const void*>(merge_parts_kernel<kType, kNarrow>), kThreads, 0};

template <bool kNarrow>
const Kernel& kernel_for(const DecodeCall& call) {
  using enum core::DType;
  if (is_plain_step(call, step_types(kBFloat16))) return kKernel<kBFloat16, kNarrow>;
  return is_plain_step(call, step_types(kFloat16)) ? kKernel<kFloat16, kNarrow> : kKernel<kAbsent, kNarrow>;
}

}  // namespace merging

template <bool kNarrow>
void merge_parts(const DecodeCall& call, PartList* list, int32_t most_slots, const core::Execution& execution) {
  if (list == nullptr) return;
  const int32_t workers = call.cut.column_workers * call.cut.stretches;
  const bool keeps_margin = call.problem.scheduling.sm_margin != 0;
  const int32_t blocks = core::clamp(keeps_margin ? workers / merging::kSharingBlocks : workers, 1, most_slots);
  const Grid grid{.blocks = static_cast<uint32_t>(blocks),
                  .rows = merging::kSharingBlocks,
                  .starts_early = call.grid().starts_early};
  launch(merging::kernel_for<kNarrow>(call), grid, execution, merging::Parameters{list, call});
}

}  // namespace heedful::gpu
