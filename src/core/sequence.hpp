// Resolves index data (lengths, cu_seqlens, cache rows, page tables) to one sequence's place in the tensors.
#pragma once

#include <cstdint>

#include "core/fault.hpp"
#include "core/problem.hpp"

namespace heedful::core {

// Checks entry `index` (0 to batch) of a cu_seqlens array, which must start at 0, never fall, and not exceed `tokens`.
HEEDFUL_RULE Fault check_offset(Vector<int32_t> offsets, int32_t index, int32_t tokens, FaultKind kind) {
  if (!offsets) return {};
  const int32_t value = offsets[index];
  const int32_t min_value = index == 0 ? 0 : offsets[index - 1];
  const int32_t max_value = index == 0 ? 0 : tokens;
  return value < min_value || value > max_value ? Fault{kind, index, value, max_value} : Fault{};
}

// A fault at any index poisons the whole call. The functions below assume that every index has passed.
HEEDFUL_RULE Fault check_offsets(const Batching& batching, int32_t index) {
  if (const Fault fault = check_offset(batching.cu_seqlens_q, index, batching.q_tokens, FaultKind::kCuSeqlensQ)) {
    return fault;
  }
  if (const Fault fault = check_offset(batching.cu_seqlens_k, index, batching.k_slots, FaultKind::kCuSeqlensK)) {
    return fault;
  }
  return check_offset(batching.cu_seqlens_new, index, batching.new_tokens, FaultKind::kCuSeqlensNew);
}

// A sequence's tokens in a batched or varlen tensor.
struct TokenSpan {
  int32_t outer = 0;
  int32_t start = 0;
  int32_t count = 0;
};

HEEDFUL_RULE TokenSpan token_span(Vector<int32_t> offsets, int32_t sequence, int32_t tokens) {
  if (!offsets) return {sequence, 0, tokens};
  const int32_t start = offsets[sequence];
  return {0, start, offsets[sequence + 1] - start};
}

struct Sequence {
  TokenSpan rows;      // its rows of q and the output; those from len_q on are empty
  TokenSpan slots;     // its cache slots; `outer` is the row of the cache or page table
  TokenSpan appended;  // its tokens of the new keys, which go to slot `used_slots` on
  int32_t len_q = 0;
  int32_t len_k = 0;    // live keys, the appended ones included
  int32_t leftpad = 0;  // key j is in slot leftpad + j
  int32_t used_slots = 0;
  Fault fault;  // if set, only `rows` means anything, and the lengths are 0
};

HEEDFUL_RULE Sequence resolve_sequence(const Batching& batching, int32_t index) {
  Sequence sequence;
  sequence.rows = token_span(batching.cu_seqlens_q, index, batching.q_tokens);
  TokenSpan slots = token_span(batching.cu_seqlens_k, index, batching.k_slots);
  if (batching.cache_rows) slots.outer = batching.cache_rows[index];
  TokenSpan appended = token_span(batching.cu_seqlens_new, index, batching.new_tokens);
  const int32_t len_q = batching.seqlens_q ? batching.seqlens_q[index] : sequence.rows.count;
  const int32_t used = batching.seqlens_k ? batching.seqlens_k[index] : slots.count;
  const int32_t leftpad = batching.leftpad_k ? batching.leftpad_k[index] : 0;
  // A seqlens_q of 0 marks padding in a CUDA graph's batch, so the sequence's other index data is ignored.
  if (batching.seqlens_q && len_q == 0) return sequence;

  const int64_t filled = int64_t{used} + appended.count;
  const auto each_limit = [&](auto require) {
    require(FaultKind::kSeqlensQ, len_q, sequence.rows.count);
    require(FaultKind::kMaxSeqlenQ, len_q, batching.max_len_q);
    require(FaultKind::kCacheRow, slots.outer, batching.k_rows - 1);
    require(FaultKind::kSeqlensK, used, slots.count);
    require(FaultKind::kCacheFull, filled, slots.count);
    require(FaultKind::kLeftpadK, leftpad, static_cast<int32_t>(min<int64_t>(filled, kMaxTokens)));
    require(FaultKind::kMaxSeqlenK, filled - leftpad, batching.max_len_k);
  };
  // The first pass only asks whether any limit is broken, which takes a GPU a fifth of the time of finding which.
  int64_t signs = 0;
  each_limit([&](FaultKind, int64_t value, int32_t limit) { signs |= value | (limit - value); });
  if (signs < 0) {
    each_limit([&](FaultKind kind, int64_t value, int32_t limit) {
      if (!sequence.fault && (value < 0 || value > limit)) {
        sequence.fault = {kind, index, static_cast<int32_t>(min<int64_t>(value, kMaxTokens)), limit};
      }
    });
    return sequence;
  }

  sequence.slots = slots;
  sequence.appended = appended;
  sequence.len_q = len_q;
  sequence.len_k = static_cast<int32_t>(filled - leftpad);
  sequence.leftpad = leftpad;
  sequence.used_slots = used;
  return sequence;
}

// The varlen output rows past the last sequence, which are empty.
HEEDFUL_RULE TokenSpan trailing_rows(const Batching& batching) {
  if (!batching.cu_seqlens_q) return {};
  const int32_t start = batching.cu_seqlens_q[batching.batch];
  return {0, start, batching.q_tokens - start};
}

// A slot's coordinates in k and v.
struct CachePlace {
  int32_t outer = 0;
  int32_t token = 0;

  HEEDFUL_RULE bool operator==(CachePlace other) const { return outer == other.outer && token == other.token; }
};

// The page-table column of a slot. A power-of-two page size shifts, since a GPU takes 25 instructions to divide.
HEEDFUL_RULE int32_t page_column(const Batching& batching, int32_t slot) {
  const auto size = static_cast<uint32_t>(batching.page_size);
  return (size & (size - 1)) == 0 ? slot >> count_ones(size - 1) : slot / batching.page_size;
}

// When paged, `outer` comes from the page table and must pass check_page before it is used.
HEEDFUL_RULE CachePlace locate_slot(const Batching& batching, const TokenSpan& slots, int32_t slot) {
  if (batching.page_size == 0) return {slots.outer, slots.start + slot};
  const int32_t column = page_column(batching, slot);
  return {batching.page_table.at(slots.outer, column), slot - (column * batching.page_size)};
}

HEEDFUL_RULE Fault check_page(const Batching& batching, int32_t sequence, int32_t page) {
  const bool bad = batching.page_size != 0 && (page < 0 || page >= batching.pages);
  return bad ? Fault{FaultKind::kPage, sequence, page, batching.pages - 1} : Fault{};
}

// Checks an entry of append_kv's `slots` other than -1, for the new token at `source`.
HEEDFUL_RULE Fault check_slot(const AppendProblem& problem, CachePlace source, int32_t slot) {
  const auto last = static_cast<int32_t>(min<int64_t>((int64_t{problem.k.outers} * problem.k.tokens) - 1, kMaxTokens));
  const int32_t token = (source.outer * problem.k_new.tokens) + source.token;
  return slot < 0 || slot > last ? Fault{FaultKind::kSlot, token, slot, last} : Fault{};
}

}  // namespace heedful::core
