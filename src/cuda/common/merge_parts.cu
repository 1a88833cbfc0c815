#include "cuda/common/merge_parts.hpp"
#include "cuda/common/parts.cuh"

namespace heedful::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kSharingBlocks = 2;  // as many as a multiprocessor holds
constexpr int kWarps = kThreads / arch::kWarpThreads;

struct Parameters {
  PartList* list;
  DecodeCall call;
};

// The more parts, the narrower a span, so that there are spans for all of them.
HEEDFUL_DEVICE void merge_share(const DecodeCall& call, const ListedPart& listed, core::Share warps) {
  const plan::Meeting meeting = listed.meeting;
  const core::Share share{(warps.index * meeting.parts) + meeting.own, warps.count * meeting.parts};
  if (meeting.parts > 32) {
    PartMerger<8, 1>(call, listed.work, meeting).run(share);
  } else if (meeting.parts > 4) {
    PartMerger<arch::kWarpThreads, 1>(call, listed.work, meeting).run(share);
  } else if (meeting.parts > 1) {
    PartMerger<arch::kWarpThreads, 4>(call, listed.work, meeting).run(share);
  }
}

__global__ void __launch_bounds__(kThreads, kSharingBlocks)
    merge_parts_kernel(const __grid_constant__ Parameters parameters) {
  arch::let_next_kernel_start();
  arch::prefetch_parameters(parameters);
  arch::wait_for_earlier_kernels();
  const uint32_t first = blockIdx.x + (threadIdx.x % 2 * gridDim.x);  // of the two that there usually are
  arch::prefetch_line(&parameters.list->at(first));
  const int32_t slots = parameters.list->slots;
  // A slot may have spans for only a few warps, so the two blocks that share it take turns to have the first.
  for (uint32_t slot = blockIdx.x, turn = blockIdx.y; slot < slots; slot += gridDim.x, ++turn) {
    const auto warp = static_cast<int>((turn % kSharingBlocks * kWarps) + (threadIdx.x / arch::kWarpThreads));
    merge_share(parameters.call, parameters.list->at(slot), {warp, kSharingBlocks * kWarps});
  }
}

const Kernel kKernel{reinterpret_cast<const void*>(merge_parts_kernel), kThreads, 0};

}  // namespace

void merge_parts(const DecodeCall& call, PartList* list, int32_t most_slots, const core::Execution& execution) {
  const int32_t blocks = core::min(most_slots, call.cut.column_workers * call.cut.stretches);
  const Grid grid{
      .blocks = static_cast<uint32_t>(blocks), .rows = kSharingBlocks, .starts_early = call.grid().starts_early};
  launch(kKernel, grid, execution, Parameters{list, call});
}

}  // namespace heedful::gpu
