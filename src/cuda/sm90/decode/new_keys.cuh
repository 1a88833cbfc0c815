// The fused KV-cache append, which saves a small decode step a launch. Each item writes the new keys of its own tiles.
#pragma once

#include "cuda/common/head_move.cuh"
#include "cuda/sm90/decode/teams.cuh"

namespace heedful::sm90::decode {

// All consumer warps call this. The first half are busy loading Q; of the others, half write K and half V. Bad index
// data stops a write, and gpu::has_bad_lookups reports it.
template <int kTileKeys>
HEEDFUL_DEVICE void append_own_keys(const core::Problem& problem, const gpu::DecodeItem& item) {
  constexpr int kTensorThreads = kConsumerThreads / 4;
  constexpr int kTokenThreads = 8;
  const int thread = consumer_thread() - (2 * kTensorThreads);
  if (thread < 0) return;
  const bool keys = thread < kTensorThreads;
  const core::Sequence& sequence = item.sequence;
  const gpu::HeadMove head{.from = keys ? problem.k_new : problem.v_new,
                           .to = keys ? problem.k : problem.v,
                           .heads = 1,
                           .dim = keys ? problem.shape.dim : problem.shape.dim_v,
                           .rotary = problem.rotary,
                           .rotates = keys && problem.rotary.keys == core::RotatedKeys::kNew,
                           .vectorized = true,
                           .first_head = item.work.kv_head};
#pragma unroll 1
  for (int token = thread % kTensorThreads / kTokenThreads; token < sequence.appended.count;
       token += kTensorThreads / kTokenThreads) {
    const int32_t slot = sequence.used_slots + token;
    if (!item.tiles.contains(slot / kTileKeys)) continue;
    const bool rotated = problem.rotary.keys == core::RotatedKeys::kNew;
    const gpu::TokenMove move{true,
                              item.work.sequence,
                              {sequence.appended.outer, sequence.appended.start + token},
                              core::locate_slot(problem.batching, sequence.slots, slot),
                              rotated ? core::new_key_rotary_position(problem.rotary, sequence, token) : 0};
    if (core::check_page(problem.batching, move.sequence, move.destination.outer)) continue;
    if (rotated && core::check_position(problem.rotary, move.sequence, move.position)) continue;
    gpu::append_heads(head, move, keys ? problem.scales.k : problem.scales.v, {thread % kTokenThreads, kTokenThreads},
                      [](int32_t) {});
  }
}

}  // namespace heedful::sm90::decode
