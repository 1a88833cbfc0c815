// Where RoPE applies to all keys, a GPU rotates each key once, into a copy in the workspace that attention reads in
// place of K. The copy is never paged and has no left padding.
#pragma once

#include <cstdint>

#include "core/work_item.hpp"

namespace heedful::plan {

HEEDFUL_RULE bool reads_key_copy(const core::Problem& problem) {
  return problem.rotary.keys == core::RotatedKeys::kAll;
}

// The copy's rows are padded to a multiple of 16 channels, so that they are aligned in every type.
inline core::HeadTensor key_copy(const core::Problem& problem, void* data) {
  const core::Batching& batching = problem.batching;
  const bool varlen = static_cast<bool>(batching.cu_seqlens_k);
  const int32_t tokens = varlen ? batching.k_slots : batching.max_len_k;
  const int64_t head_stride = core::round_up(problem.shape.dim, 16);
  const int64_t token_stride = head_stride * problem.shape.kv_heads;
  return {data, token_stride * tokens, token_stride, head_stride, varlen ? 1 : batching.batch, tokens, problem.k.dtype};
}

inline int64_t key_copy_bytes(const core::Problem& problem) {
  if (!reads_key_copy(problem)) return 0;
  const core::HeadTensor copy = key_copy(problem, nullptr);
  return copy.outers * copy.outer_stride * core::element_bytes(copy.dtype);
}

HEEDFUL_RULE core::CachePlace locate_in_copy(const core::Batching& batching, int32_t sequence,
                                             const core::TokenSpan& slots, int32_t key) {
  return {batching.cu_seqlens_k ? 0 : sequence, slots.start + key};
}

HEEDFUL_RULE core::CachePlace locate_key(const core::Batching& batching, const core::WorkItem& item, int32_t key,
                                         bool in_copy) {
  return in_copy ? locate_in_copy(batching, item.sequence, item.slots, key)
                 : core::locate_slot(batching, item.slots, item.leftpad + key);
}

}  // namespace heedful::plan
