// Checks of the index data that a sequence looks up token by token: its pages, its rotary positions, and what its
// append needs.
#pragma once

#include <cstdint>

#include "core/append.hpp"
#include "core/rotary.hpp"
#include "core/visibility.hpp"

namespace heedful::core {

// One participant's portion of a job that `count` threads, warps or CTAs divide: steps index, index + count, and so on.
struct Slice {
  int32_t index = 0;
  int32_t count = 1;
};

// Returns a negative one of value_at(first) .. value_at(end - 1) if there is any, else the largest; 0 if first >= end.
template <class ValueAt>
HEEDFUL_RULE int32_t worst_index(int32_t first, int32_t end, Slice slice, ValueAt value_at) {
  // A GPU overlaps loads only if no branch lies between them, so loads past the end repeat the last index.
  constexpr uint32_t kAtOnce = 8;
  const auto last = static_cast<uint32_t>(end) - 1;
  uint32_t worst = 0;
  for (uint32_t at = static_cast<uint32_t>(first) + slice.index; at < static_cast<uint32_t>(end);
       at += kAtOnce * slice.count) {
    for (uint32_t step = 0; step < kAtOnce; ++step) {
      worst = max(worst, static_cast<uint32_t>(value_at(static_cast<int32_t>(min(at + (step * slice.count), last)))));
    }
  }
  return static_cast<int32_t>(worst);
}

// Checks the pages of slots first .. end - 1.
HEEDFUL_RULE Fault check_pages(const Batching& batching, int32_t index, const TokenSpan& slots, int32_t first,
                               int32_t end, Slice slice) {
  if (batching.page_size == 0 || first >= end) return {};
  const auto page_at = [&](int32_t column) { return batching.page_table.at(slots.outer, column); };
  return check_page(batching, index,
                    worst_index(first / batching.page_size, ceil_div(end, batching.page_size), slice, page_at));
}

// Unless the caller has `given` them, positions never fall, and only the last needs checking.
template <class PositionAt>
HEEDFUL_RULE Fault check_positions(const Rotary& rotary, int32_t index, const Matrix<int32_t>& given, int32_t first,
                                   int32_t end, Slice slice, PositionAt position_at) {
  if (first >= end) return {};
  return check_position(rotary, index, given ? worst_index(first, end, slice, position_at) : position_at(end - 1));
}

HEEDFUL_RULE Fault check_keys(const Problem& problem, int32_t index, const Sequence& sequence, KeyRange keys,
                              Slice slice) {
  const int32_t first = sequence.leftpad + keys.begin;
  const int32_t end = sequence.leftpad + keys.end;
  if (const Fault fault = check_pages(problem.batching, index, sequence.slots, first, end, slice)) return fault;
  if (problem.rotary.keys != RotatedKeys::kAll) return {};
  return check_positions(problem.rotary, index, problem.rotary.positions_k, first, end, slice,
                         [&](int32_t slot) { return slot_rotary_position(problem.rotary, sequence.slots, slot); });
}

// Only scale tensors need a check here: the host has checked any scale that was given as a number.
HEEDFUL_RULE bool appends_under_scale_tensors(const Problem& problem) {
  return problem.batching.new_tokens != 0 && (problem.scales.k.table || problem.scales.v.table);
}

HEEDFUL_RULE Fault check_scales(const Problem& problem, int32_t index, Slice slice) {
  if (!appends_under_scale_tensors(problem)) return {};
  const bool is_mla = static_cast<bool>(problem.q_latent);
  for (int32_t head = slice.index; head < problem.shape.kv_heads; head += slice.count) {
    if (const Fault fault = check_divisors(problem.scales.k, problem.scales.v, is_mla, index, head)) return fault;
  }
  return {};
}

HEEDFUL_RULE Fault check_appended(const Problem& problem, int32_t index, const Sequence& sequence, Slice slice) {
  const int32_t count = sequence.appended.count;
  if (count == 0) return {};
  const int32_t first = sequence.used_slots;
  if (const Fault fault = check_pages(problem.batching, index, sequence.slots, first, first + count, slice))
    return fault;
  if (const Fault fault = check_scales(problem, index, slice)) return fault;
  if (const SlotClash* const clashes = problem.scheduling.clashes; clashes != nullptr && slice.index == 0) {
    if (const Fault fault = confirm_clash(problem.batching, index, sequence, clashes[index])) return fault;
  }
  if (problem.rotary.keys != RotatedKeys::kNew) return {};
  return check_positions(problem.rotary, index, problem.rotary.positions_k, 0, count, slice,
                         [&](int32_t token) { return new_key_rotary_position(problem.rotary, sequence, token); });
}

// Whether a call reads index data even where the host knows its lengths.
HEEDFUL_RULE bool has_lookups(const Problem& problem) {
  return problem.batching.page_size != 0 || problem.batching.cache_rows || problem.rotary ||
         appends_under_scale_tensors(problem);
}

// Runs this thread's slice of the checks on a sequence's queries, its appended keys, and `keys`.
HEEDFUL_RULE Fault check_lookups(const Problem& problem, int32_t index, const Sequence& sequence,
                                 const VisibleKeys& keys, Slice slice) {
  if (!has_lookups(problem)) return {};
  if (const Fault fault = check_keys(problem, index, sequence, keys.sinks, slice)) return fault;
  if (const Fault fault = check_keys(problem, index, sequence, keys.window, slice)) return fault;
  if (const Fault fault = check_appended(problem, index, sequence, slice)) return fault;
  if (!problem.rotary) return {};
  return check_positions(problem.rotary, index, problem.rotary.positions_q, 0, sequence.len_q, slice,
                         [&](int32_t query) { return query_rotary_position(problem.rotary, sequence, query); });
}

}  // namespace heedful::core
