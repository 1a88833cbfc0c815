// Merges the parts of split items into the output. A row's parts are shared among one to eight warps.
#include <bit>

#include "cuda/common/parts.hpp"
#include "cuda/devices.hpp"
#include "cuda/runtime.hpp"
#include "cuda/tile/merge.cuh"

namespace heedful::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kBlocksPerMultiprocessor = 4;

struct Parameters {
  Parts parts;
  core::RowPacking packing;
  int32_t row_warps;
  int32_t tasks_per_job;  // a task is kWarps / row_warps rows
  core::Problem problem;
};

__global__ void __launch_bounds__(kWarps* arch::kWarpThreads, kBlocksPerMultiprocessor)
    merge_parts_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ __align__(16) float handed_over[kWarps][part_row_floats(kGroupChannels * arch::kWarpThreads)];
  const core::Problem& problem = parameters.problem;
  const Parts& parts = parameters.parts;
  const int32_t dim_v = problem.shape.dim_v;
  const int groups = core::ceil_div(dim_v, kGroupChannels);
  const int warp = arch::warp();
  const int role = warp % parameters.row_warps;
  arch::let_next_kernel_start();
  arch::wait_for_earlier_kernels();

  const int32_t tasks = (parts.job_count != nullptr ? *parts.job_count : parts.most_jobs) * parameters.tasks_per_job;
  for (auto task = static_cast<int32_t>(blockIdx.x); task < tasks; task += static_cast<int32_t>(gridDim.x)) {
    const MergeJob job = parts.jobs[task / parameters.tasks_per_job];
    if (job.parts == 0) continue;
    const int row_index = ((task % parameters.tasks_per_job * kWarps) + warp) / parameters.row_warps;
    const tile::Row row = tile::WarpRows{parameters.packing, problem.rules, 0, 0}.at(job.item, row_index);
    for (int first_group = 0; first_group < groups; first_group += arch::kWarpThreads) {
      const int group = first_group + arch::lane();
      const bool active = row.live && group < groups;
      tile::MergedGroup merged;
#pragma unroll 4
      for (int part = role; part < (active ? job.parts : 0); part += parameters.row_warps) {
        merged.add_part(parts.row(part == 0 ? job.first_slot : job.later_slots + part, row_index, dim_v), group);
      }
      if (parameters.row_warps > 1) {
        merged.store_part(handed_over[warp], arch::lane());
        __syncthreads();
        for (int other = 1; role == 0 && other < parameters.row_warps; ++other) {
          merged.add_part(handed_over[warp + other], arch::lane());
        }
        __syncthreads();
      }
      if (active && role == 0) merged.store_output(problem, job.item, row, group);
    }
  }
}

const Kernel kKernel{reinterpret_cast<const void*>(merge_parts_kernel), kWarps * arch::kWarpThreads, 0};

}  // namespace

void merge_parts(const core::Problem& problem, const Parts& parts, core::RowPacking packing, bool fixed_order,
                 const core::Execution& execution) {
  const int64_t resident = int64_t{kBlocksPerMultiprocessor} * devices().list[execution.device].multiprocessors;
  // As many warps to a row as still lets every task start at once.
  const auto spare_warps = static_cast<uint64_t>(resident * kWarps / (int64_t{parts.most_jobs} * parts.slot_rows));
  const int32_t row_warps = fixed_order ? 1 : std::bit_floor(core::clamp<uint64_t>(spare_warps, 1, kWarps));
  const int32_t tasks_per_job = core::ceil_div(parts.slot_rows * row_warps, kWarps);
  const auto blocks = static_cast<uint32_t>(core::min(int64_t{parts.most_jobs} * tasks_per_job, resident));
  launch(kKernel, {blocks}, execution, Parameters{parts, packing, row_warps, tasks_per_job, problem});
}

}  // namespace heedful::gpu
