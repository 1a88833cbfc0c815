// What the kernels that move one token's heads per block have in common.
#pragma once

#include "cuda/common/record_fault.cuh"
#include "cuda/runtime.hpp"
#include "cuda/tile/channels.cuh"

namespace heedful::gpu {

// Blocks stride over the tokens, so any count fits the grid.
inline Grid token_grid(int64_t tokens) {
  constexpr int64_t kMostBlocks = 1 << 16;
  return {static_cast<uint32_t>(core::min(tokens, kMostBlocks))};
}

// Calls visit(place) for this block's share of a tensor's tokens.
template <class Visit>
HEEDFUL_DEVICE void each_token(const core::HeadTensor& tensor, Visit visit) {
  // A call has at most 2^31 - 1 tokens, but a cache may have more slots.
  const int64_t tokens = int64_t{tensor.outers} * tensor.tokens;
  for (int64_t index = blockIdx.x; index < tokens; index += gridDim.x) {
    visit(core::CachePlace{static_cast<int32_t>(index / tensor.tokens), static_cast<int32_t>(index % tensor.tokens)});
  }
}

// The sequence that a token belongs to; `batch` if it lies past the last. For a whole block, and good offsets.
HEEDFUL_DEVICE int32_t find_sequence(core::Vector<int32_t> offsets, int32_t batch, core::CachePlace place) {
  if (!offsets) return place.outer;
  const auto threads = static_cast<int32_t>(blockDim.x);
  int32_t found = 0;
  for (int32_t span = batch; span > 0;) {
    const int32_t step = core::ceil_div(span, threads);
    const int64_t probe = found + (int64_t{step} * (threadIdx.x + 1));
    found += step * __syncthreads_count(probe <= batch && offsets[probe] <= place.token);
    span = step - 1;
  }
  return found;
}

// All heads of one token, from one tensor to another.
struct TokenMove {
  const core::HeadTensor& from;
  core::CachePlace source;
  const core::HeadTensor& to;
  core::CachePlace destination;
  int32_t heads;
  int32_t dim;
  const core::Rotary& rotary;
  bool turns;
  int32_t position;

  // adjust(piece, head) sees each piece after its turn.
  template <class Adjust>
  HEEDFUL_DEVICE void run(core::Share share, bool in_runs, Adjust adjust) const {
    tile::with_run_length(in_runs, [&]<int kRun>() {
      const int pieces = tile::HeadPiece<kRun>::count(dim);
      for (int index = share.index; index < heads * pieces; index += share.count) {
        const int32_t head = index / pieces;
        tile::HeadPiece<kRun> piece(index % pieces, dim, rotary, turns);
        piece.load(tile::RowChannels(from, source, head), from.dtype);
        piece.turn(position);
        adjust(piece, head);
        piece.store(tile::RowChannels(to, destination, head), to.dtype);
      }
    });
  }
};

}  // namespace heedful::gpu
