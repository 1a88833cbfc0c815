// Copies a token's heads from one tensor to another, applying RoPE and converting the type.
#pragma once

#include "cuda/tile/channels.cuh"

namespace heedful::gpu {

struct TokenMove {
  bool exists = false;
  int32_t sequence = 0;
  core::CachePlace source;
  core::CachePlace destination;
  int32_t position = 0;
};

// The copy of some heads of a token. Threads take it in tile::HeadPiece pieces, each with whole RoPE pairs.
struct HeadMove {
  const core::HeadTensor& from;
  const core::HeadTensor& to;
  int32_t heads;
  int32_t dim;
  const core::Rotary& rotary;
  bool rotates;
  bool vectorized;
  int32_t first_head = 0;

  // adjust(piece, head) sees each piece after RoPE, and returns whether to store it.
  template <class Adjust>
  HEEDFUL_DEVICE void run(const TokenMove& token, core::Slice slice, Adjust adjust) const {
    tile::with_vec_length(vectorized, [&]<int kVec>() {
      const int pieces = tile::HeadPiece<kVec>::count(dim);
      for (int index = slice.index; index < heads * pieces; index += slice.count) {
        const int32_t head = first_head + (index / pieces);
        tile::HeadPiece<kVec> piece(index % pieces, dim, rotary, rotates);
        piece.load_rotated(tile::RowChannels(from, token.source, head), from.dtype, token.position);
        if (adjust(piece, head)) piece.store(tile::RowChannels(to, token.destination, head), to.dtype);
      }
    });
  }
};

// Copies heads into a cache, which stores values divided by `scale`. For a head whose scale cannot be divided by, it
// leaves the cache as it was and calls refuse(head).
template <class Refuse>
HEEDFUL_DEVICE void append_heads(const HeadMove& heads, const TokenMove& token, const core::Factor& scale,
                                 core::Slice slice, Refuse refuse) {
  heads.run(token, slice, [&](auto& piece, int32_t head) {
    if (scale.is_one()) return true;
    const float divisor = scale.at(token.sequence, head);
    core::is_divisor(divisor) ? piece.divide(divisor) : refuse(head);
    return core::is_divisor(divisor);
  });
}

}  // namespace heedful::gpu
