// How an attention kernel lists its partials for the combine kernel (combine_kernel.hpp). One thread of each CTA makes
// these calls.
#pragma once

#include "cuda/common/combine_kernel.hpp"
#include "cuda/common/stream_k_range.cuh"

namespace heedful::gpu {

HEEDFUL_DEVICE void start_partial_list(PartialList& list, const DecodeCall& call, const StreamKRange& range,
                                       uint32_t first_head_group = blockIdx.x, uint32_t index = blockIdx.y) {
  const plan::DecodeSchedule& schedule = call.schedule;
  const bool is_stream_k = schedule.split_mode == plan::SplitMode::kStreamK;
  if (first_head_group == 0 && index == 0) {
    list.count = schedule.head_groups * (is_stream_k ? 2 * schedule.ranges : static_cast<int32_t>(range.total));
  }
  if (!is_stream_k) return;
  // Either of a range's two partials may stay unused, so both start out marked as having no splits.
  for (uint32_t head_group = first_head_group; head_group < schedule.head_groups;
       head_group += schedule.head_group_ctas) {
    list.at((head_group * schedule.ranges) + index).split_group.splits = 0;
    list.at(((schedule.head_groups + head_group) * schedule.ranges) + index).split_group.splits = 0;
  }
}

// Lists the item's partial, and returns its index in the workspace.
HEEDFUL_DEVICE int32_t list_partial(PartialList& list, const DecodeCall& call, const StreamKRange& range,
                                    const DecodeItem& item) {
  if (item.split.is_whole() && call.schedule.split_mode == plan::SplitMode::kStreamK) return 0;
  const plan::SplitGroup split_group = range.split_group_of(call, item);
  const int32_t partial = split_group.partial(split_group.own);
  list.at(partial) = {split_group, item.work};
  return partial;
}

}  // namespace heedful::gpu
