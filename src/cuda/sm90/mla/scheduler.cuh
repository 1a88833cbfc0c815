// Cuts the block's next item. For one thread of a summer, between items, when it has registers to spare.
#pragma once

#include "cuda/common/list_parts.cuh"
#include "cuda/sm90/mla/shared.cuh"

namespace heedful::sm90::mla {

template <Config kConfig>
HEEDFUL_DEVICE void start_schedule(const Parameters& parameters, Shared<kConfig>& shared) {
  shared.walk = gpu::StretchWalk::along(shared.stretch);
  if (parameters.parts != nullptr) gpu::start_part_list(*parameters.parts, parameters.call, shared.stretch);
}

template <Config kConfig>
HEEDFUL_DEVICE void publish_item(const Parameters& parameters, Shared<kConfig>& shared, ItemRing::Cursor cursor) {
  const gpu::DecodeCall& call = parameters.call;
  shared.items.publish(cursor, [&](gpu::DecodeItem& item) {
    shared.walk.template cut_next<kTileKeys>(call, shared.stretch, parameters.key_grid, item);
    core::WorkItem& work = item.work;
    if (work.sequence == gpu::DecodeItem::kNoMore) return;
    ItemNotes& notes = shared.notes[cursor.slot()];
    notes.scale = tile::ScoreScale::of(call.problem, work);
    if (notes.scale.factor != 1.0F) work.inner = {};  // edge tiles apply it
    if (item.tiles.count == 0) {                      // one tile, all hidden, takes the place of none
      work.tiles = {.window = {.tiles = 1}};
      work.inner = {};
      item.tiles = {0, 1};
    }
    const int32_t position = core::query_position(call.problem.rules, work.first_query, work.len_q, work.len_k);
    notes.first_window = core::sliding_window(call.problem.rules, position, work.len_k);
    if (parameters.parts != nullptr) notes.slot = gpu::list_part(*parameters.parts, call, shared.stretch, item);
  });
}

}  // namespace heedful::sm90::mla
