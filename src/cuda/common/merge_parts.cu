#include "cuda/common/merge_parts.hpp"
#include "cuda/common/parts.cuh"
#include "cuda/common/plain_step.hpp"

namespace heedful::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kSharingBlocks = 2;
#if __CUDA_ARCH__ == 900
constexpr bool kIsForHopper = true;  // whose MLA kernel alone writes narrow parts
#else
constexpr bool kIsForHopper = false;
#endif
// In the registers of two blocks, the code for other GPUs spills.
constexpr int kResidentBlocks = kIsForHopper ? kSharingBlocks : 1;
constexpr int kWarps = kThreads / arch::kWarpThreads;

struct Parameters {
  PartList* list;
  DecodeCall call;
};

HEEDFUL_RULE constexpr StepTypes step_types(core::DType type) {
  return {type, false, kMostRopeChannels, kMostLatentChannels};
}

// With a type, it is for a plain step.
template <core::DType kType>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    merge_parts_kernel(const __grid_constant__ Parameters parameters) {
  const DecodeCall& call = as_plain_step_if<kType != core::DType::kAbsent>(parameters.call, step_types(kType));
  arch::let_next_kernel_start();
  arch::prefetch_parameters(parameters);
  arch::wait_for_earlier_kernels();
  const uint32_t first = blockIdx.x + (threadIdx.x % 2 * gridDim.x);  // of the two that there usually are
  arch::prefetch_line(&parameters.list->at(first));
  const int32_t slots = arch::uniform(parameters.list->slots);
  // A slot may have spans for only a few warps, so the two blocks that share it take turns to have the first.
#pragma unroll 1
  for (uint32_t slot = blockIdx.x, turn = blockIdx.y; slot < slots; slot += gridDim.x, ++turn) {
    const auto warp = static_cast<int>((turn % kSharingBlocks * kWarps) + arch::warp());
    const ListedPart& listed = parameters.list->at(slot);
    if (listed.meeting.parts < 2) continue;
    const core::Share share =
        share_of_warp({listed.meeting.own, listed.meeting.parts}, {warp, kSharingBlocks * kWarps});
    if (kIsForHopper && call.cut.narrow_parts) {
      merge_share<kIsForHopper>(call, listed, share);
    } else {
      merge_share<false>(call, listed, share);
    }
  }
}

template <core::DType kType>
const Kernel kKernel{reinterpret_cast<const void*>(merge_parts_kernel<kType>), kThreads, 0};

const Kernel& kernel_for(const DecodeCall& call) {
  using enum core::DType;
  if (is_plain_step(call, step_types(kBFloat16))) return kKernel<kBFloat16>;
  return is_plain_step(call, step_types(kFloat16)) ? kKernel<kFloat16> : kKernel<kAbsent>;
}

}  // namespace

void merge_parts(const DecodeCall& call, PartList* list, int32_t most_slots, const core::Execution& execution) {
  if (list == nullptr) return;
  const int32_t blocks = core::min(most_slots, call.cut.column_workers * call.cut.stretches);
  const Grid grid{
      .blocks = static_cast<uint32_t>(blocks), .rows = kSharingBlocks, .starts_early = call.grid().starts_early};
  launch(kernel_for(call), grid, execution, Parameters{list, call});
}

}  // namespace heedful::gpu
