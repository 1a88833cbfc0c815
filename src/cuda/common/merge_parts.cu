#include "cuda/common/merge_parts.hpp"
#include "cuda/common/parts.cuh"

namespace heedful::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / arch::kWarpThreads;

struct Parameters {
  PartList* list;
  DecodeCall call;
};

HEEDFUL_DEVICE void merge_share(const DecodeCall& call, const ListedPart& listed) {
  const plan::Meeting meeting = listed.meeting;
  if (meeting.parts < 2) return;
  const int all = count_live_rows(listed.work, call.cut.packing) * count_groups(call);
  const int each = core::round_up(core::ceil_div(all, meeting.parts), 2);  // whole sectors
  const core::Share warps{static_cast<int>((blockIdx.y * kWarps) + (threadIdx.x / arch::kWarpThreads)),
                          static_cast<int>(gridDim.y * kWarps)};
  merge_groups(call, listed.work, meeting, meeting.own * each, min((meeting.own + 1) * each, all), warps);
}

__global__ void __launch_bounds__(kThreads, 2) merge_parts_kernel(const __grid_constant__ Parameters parameters) {
  arch::let_next_kernel_start();
  arch::prefetch_parameters(parameters);
  arch::wait_for_earlier_kernels();
  const uint32_t first = blockIdx.x + (threadIdx.x % 2 * gridDim.x);
  arch::prefetch_line(&parameters.list->at(first));
  const int32_t slots = parameters.list->slots;
  for (uint32_t slot = blockIdx.x; slot < slots; slot += gridDim.x)
    merge_share(parameters.call, parameters.list->at(slot));
}

const Kernel kKernel{reinterpret_cast<const void*>(merge_parts_kernel), kThreads, 0};

}  // namespace

void merge_parts(const DecodeCall& call, PartList* list, int32_t most_slots, const core::Execution& execution) {
  // As many blocks as a GPU holds at once.
  const int32_t blocks = core::min(most_slots, call.cut.column_workers * call.cut.stretches);
  const Grid grid{.blocks = static_cast<uint32_t>(blocks), .rows = 2, .starts_early = call.grid().starts_early};
  launch(kKernel, grid, execution, Parameters{list, call});
}

}  // namespace heedful::gpu
