// An attention kernel's side of merge_parts.hpp. One thread of each worker makes these calls.
#pragma once

#include "cuda/common/merge_parts.hpp"
#include "cuda/common/stretch.cuh"

namespace heedful::gpu {

HEEDFUL_DEVICE void start_part_list(PartList& list, const DecodeCall& call, const Stretch& stretch,
                                    uint32_t first_column = blockIdx.x, uint32_t index = blockIdx.y) {
  const plan::DecodeCut& cut = call.cut;
  const bool balanced = cut.splitting == plan::Splitting::kBalanced;
  if (first_column == 0 && index == 0) {
    list.slots = cut.columns * (balanced ? 2 * cut.stretches : static_cast<int32_t>(stretch.total));
  }
  if (!balanced) return;
  // Either of a stretch's two slots may stay unused.
  for (uint32_t column = first_column; column < cut.columns; column += cut.column_workers) {
    list.at((column * cut.stretches) + index).meeting.parts = 0;
    list.at(((cut.columns + column) * cut.stretches) + index).meeting.parts = 0;
  }
}

// Returns the item's slot.
HEEDFUL_DEVICE int32_t list_part(PartList& list, const DecodeCall& call, const Stretch& stretch,
                                 const DecodeItem& item) {
  if (item.part.is_whole() && call.cut.splitting == plan::Splitting::kBalanced) return 0;
  const plan::Meeting meeting = stretch.meeting_of(call, item);
  const int32_t slot = meeting.slot(meeting.own);
  list.at(slot) = {meeting, item.work};
  return slot;
}

}  // namespace heedful::gpu
