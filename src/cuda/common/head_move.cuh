// Moves a token's heads from one tensor to another, turned and converted.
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

// What happens to some heads of a token.
struct HeadMove {
  const core::HeadTensor& from;
  const core::HeadTensor& to;
  int32_t heads;
  int32_t dim;
  const core::Rotary& rotary;
  bool rotates;
  bool vectorized;
  int32_t first_head = 0;

  // adjust(piece, head) sees each piece after its turn, and returns whether to store it.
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

// Into a cache, which stores its values over `scale`. A head whose scale is no divisor is left as it was, with a call
// of refuse(head).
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
