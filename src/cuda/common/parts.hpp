// What a kernel leaves in the workspace for an item whose keys were split, and the kernel that merges it.
#pragma once

#include <cstdint>

#include "core/backend.hpp"
#include "core/work_item.hpp"

namespace heedful::gpu {

// A part's row is FP32: its core::SoftmaxState padded to one group, then its weighted sums of V, not yet divided.
inline constexpr int kGroupChannels = 4;

HEEDFUL_RULE constexpr int32_t part_row_floats(int32_t dim_v) {
  return kGroupChannels + core::round_up(dim_v, kGroupChannels);
}

struct MergeJob {
  int32_t parts;  // 0: nothing to do
  int32_t first_slot;
  int32_t later_slots;  // part i > 0 is in slot later_slots + i
  core::WorkItem item;
};

struct Parts {
  int32_t* job_count = nullptr;  // null when that is `most_jobs`
  MergeJob* jobs = nullptr;      // null when nothing is ever split
  float* slots = nullptr;
  int32_t most_jobs = 0;
  int32_t slot_rows = 0;

  HEEDFUL_RULE float* row(int32_t slot, int32_t row, int32_t dim_v) const {
    return slots + (((int64_t{slot} * slot_rows) + row) * part_row_floats(dim_v));
  }
};

// With `fixed_order`, the order of summation does not depend on the size of the call.
void merge_parts(const core::Problem& problem, const Parts& parts, core::RowPacking packing, bool fixed_order,
                 const core::Execution& execution);

}  // namespace heedful::gpu
