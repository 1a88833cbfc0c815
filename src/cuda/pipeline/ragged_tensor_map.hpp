// A TMA tensor map whose boxes read zeros outside a run of tokens chosen at run time. A box is what one TMA instruction
// moves.
//
// TMA zero-fills only outside the tensor, but the token after a sequence's last may hold NaN, and a P of zero does not
// cancel that. So the token axis is exactly one box long, and another axis, the *slide*, moves it through memory.
// Starting a box part-way along the token axis pushes the unwanted rows out of bounds.
//
// Near the tensor's start the slide is negative. The map's base cannot move back to allow for that, since the hardware
// reads the base in place of what is out of bounds. Instead a last axis, the *wrap*, takes the address around 2^64.
// Both ideas are from Triton's ragged descriptors.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"
#include "cuda/runtime.hpp"

namespace heedful::inline pipeline {

// A box is 128 bytes of channels by `heads` by `tokens`; heads vary faster.
struct BoxShape {
  int32_t heads = 1;
  int32_t tokens = 0;
};

// A box's TMA coordinates on axes 1 to 4; axis 0 is the channel.
struct RaggedCoordinates {
  int32_t head;
  int32_t row;
  int32_t slide;
  int32_t wrap;
};

struct RaggedTensorMap {
  static constexpr int32_t kWrap = 1 << 30;  // this many steps on the wrap axis undo as many on the slide axis

  gpu::TensorMap map;
  int32_t outer_steps;  // the tensor's outer stride, in steps of the slide
  int32_t token_steps;  // its token stride, likewise
  int32_t box_tokens = 1;

  // Returns the coordinates of the box whose row 0 is at `place`, and which reads only its rows low .. high - 1. It can
  // be clipped at one end only: `low` must be 0, or `high` must be box_tokens.
  HEEDFUL_RULE RaggedCoordinates coordinates(core::CachePlace place, int32_t head, int32_t low, int32_t high) const {
    if (low >= high) return {0, box_tokens, 0, 0};
    const int32_t row = box_tokens - high - low;
    const int32_t slide = (place.outer * outer_steps) + ((place.token - row) * token_steps);
    const int32_t wrap = slide < 0 ? kWrap : 0;
    return {head, row, slide + wrap, wrap};
  }
};

// The map of a tile's last panel, if its boxes take only the chunks that the tensor has. They leave the others alone.
struct LastPanel {
  gpu::TensorMap map;
  int32_t chunks;
};

// A map needs aligned rows and no negative stride, and the slide's 31 bits must span the tensor, as they always do up
// to 16 GB.
bool has_tensor_map(const core::HeadTensor& tensor);

// Whether TMA can load the call's K and V in boxes of so many tokens. Otherwise cp.async gathers their rows.
bool loads_by_tma(const core::Problem& problem, int32_t box_tokens);

// Tiles must start at multiples of this many slots, so that no box crosses a page.
inline int32_t key_grid(const core::Batching& batching, BoxShape box, bool by_tma) {
  return by_tma && batching.page_size != 0 ? box.tokens : 1;
}

// `readable` is any device memory. It stands in for an empty tensor, which may have no address.
RaggedTensorMap make_tensor_map(const core::HeadTensor& tensor, int32_t heads, int32_t dim, BoxShape box,
                                const void* readable);

// The same for the panel from `first_channel` on.
LastPanel make_last_panel(const core::HeadTensor& tensor, int32_t heads, int32_t dim, int32_t first_channel,
                          BoxShape box, const void* readable);

// The map of a tensor with one head whose rows are whole 128-byte panels. A box takes `panels` of each row at once.
// Axis 1 is the row and axis 2 the panel, so that a box lands as a SwizzledTile.
RaggedTensorMap make_panel_map(const core::HeadTensor& tensor, int32_t dim, int32_t panels, int32_t tokens,
                               const void* readable);

}  // namespace heedful::inline pipeline
