// The loop shared by the kernels that copy tokens between tensors (append and RoPE). A CTA takes a few tokens at a
// time: one thread for each finds where it goes, and then all threads copy their heads.
#pragma once

#include "cuda/common/head_move.cuh"
#include "cuda/common/record_fault.cuh"
#include "cuda/runtime.hpp"

namespace heedful::gpu {

inline constexpr int kTokenThreads = 256;
inline constexpr int kMaxCtaTokens = 32;

// How a tensor's tokens are divided among CTAs.
struct TokenSharing {
  int64_t tokens;
  int32_t row_tokens;  // the length of the tensor's token axis
  int32_t cta_tokens;  // tokens that a CTA takes at a time; a power of two

  // A few tokens are spread over many CTAs, for low latency. Many tokens are grouped, to amortise a CTA's fixed cost.
  static TokenSharing of(const core::HeadTensor& tensor) {
    constexpr int64_t kResidentCtas = 512;
    const int64_t tokens = int64_t{tensor.outers} * tensor.tokens;
    const auto each =
        static_cast<uint32_t>(core::clamp<int64_t>(core::ceil_div(tokens, kResidentCtas), 1, kMaxCtaTokens));
    return {tokens, tensor.tokens, static_cast<int32_t>(std::bit_ceil(each))};
  }

  Grid grid() const {
    constexpr int64_t kMaxCtas = 1 << 16;
    return {static_cast<uint32_t>(core::min(core::ceil_div<int64_t>(tokens, cta_tokens), kMaxCtas))};
  }
};

// locate(place) gives a token's TokenMove. Then each of that token's threads calls move(the TokenMove, its slice).
template <class Locate, class Move>
HEEDFUL_DEVICE void move_tokens(const TokenSharing& sharing, Locate locate, Move move) {
  __shared__ alignas(TokenMove) uint8_t storage[kMaxCtaTokens * sizeof(TokenMove)];
  auto* const moves = reinterpret_cast<TokenMove*>(storage);
  const auto thread = static_cast<int32_t>(threadIdx.x);
  const int32_t token_threads = kTokenThreads / sharing.cta_tokens;
  const int64_t step = int64_t{gridDim.x} * sharing.cta_tokens;
  for (int64_t first = int64_t{blockIdx.x} * sharing.cta_tokens; first < sharing.tokens; first += step) {
    const int64_t index = first + thread;
    if (thread < sharing.cta_tokens) {
      const auto outer = static_cast<int32_t>(sharing.row_tokens == 1 ? index : index / sharing.row_tokens);
      const core::CachePlace place{outer, static_cast<int32_t>(index - (int64_t{outer} * sharing.row_tokens))};
      moves[thread] = index < sharing.tokens ? locate(place) : TokenMove{};
    }
    __syncthreads();
    const TokenMove own = moves[thread / token_threads];
    if (own.exists) move(own, core::Slice{thread % token_threads, token_threads});
    __syncthreads();
  }
}

// The sequence that a token belongs to; `batch` if it lies past the last. The offsets must be good.
HEEDFUL_DEVICE int32_t find_sequence(core::Vector<int32_t> offsets, int32_t batch, core::CachePlace place) {
  return offsets ? core::last_at_most(batch, place.token, [&](int32_t index) { return offsets[index]; }) : place.outer;
}

// A new token whose slot follows from its sequence's length, not from `slots`. The offsets must be good.
struct NewToken {
  int32_t index;  // of its sequence
  core::Sequence sequence;
  int32_t token;  // among the sequence's new ones

  static HEEDFUL_DEVICE NewToken of(const core::Batching& batching, core::CachePlace source) {
    const int32_t index = find_sequence(batching.cu_seqlens_new, batching.batch, source);
    const core::Sequence sequence =
        index == batching.batch ? core::Sequence{} : core::resolve_sequence(batching, index);
    return {index, sequence, source.token - sequence.appended.start};
  }

  HEEDFUL_DEVICE bool exists() const { return sequence.appended.count != 0; }
  HEEDFUL_DEVICE int32_t slot() const { return sequence.used_slots + token; }
  HEEDFUL_DEVICE core::CachePlace destination(const core::Batching& batching) const {
    return core::locate_slot(batching, sequence.slots, slot());
  }
};

}  // namespace heedful::gpu
