// RoPE: the positions of queries and keys, the pairing of channels, and the rotation.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"

namespace heedful::core {

// By default a query's position is the slot that it lines up with when the last query is aligned with the last key.
HEEDFUL_RULE int32_t query_rotary_position(const Rotary& rotary, const Sequence& sequence, int32_t query) {
  if (rotary.positions_q) return rotary.positions_q.at(sequence.rows.outer, sequence.rows.start + query);
  return max(sequence.leftpad + sequence.len_k - sequence.len_q + query, 0);
}

// The position of the sequence's `token`th appended key, for RotatedKeys::kNew.
HEEDFUL_RULE int32_t new_key_rotary_position(const Rotary& rotary, const Sequence& sequence, int32_t token) {
  if (rotary.positions_k) return rotary.positions_k.at(sequence.appended.outer, sequence.appended.start + token);
  return sequence.used_slots + token;
}

// The position of a cached key, for RotatedKeys::kAll: the cache holds keys unrotated, and RoPE applies as they are
// read.
HEEDFUL_RULE int32_t slot_rotary_position(const Rotary& rotary, const TokenSpan& slots, int32_t slot) {
  return rotary.positions_k ? rotary.positions_k.at(slots.outer, slots.start + slot) : slot;
}

HEEDFUL_RULE Fault check_position(const Rotary& rotary, int32_t sequence, int32_t position) {
  const bool bad = position < 0 || position >= rotary.positions;
  return bad ? Fault{FaultKind::kPosition, sequence, position, rotary.positions - 1} : Fault{};
}

template <class T>
struct Pair {
  T first;
  T second;
};

HEEDFUL_RULE Pair<int32_t> paired_channels(const Rotary& rotary, int32_t pair) {
  return rotary.interleaved ? Pair<int32_t>{2 * pair, (2 * pair) + 1} : Pair<int32_t>{pair, pair + (rotary.width / 2)};
}

// `Real` is float, or a vector of floats.
template <class Real>
HEEDFUL_RULE Pair<Real> rotate(Pair<Real> x, Real cos, Real sin) {
  return {(x.first * cos) - (x.second * sin), (x.second * cos) + (x.first * sin)};
}

}  // namespace heedful::core
