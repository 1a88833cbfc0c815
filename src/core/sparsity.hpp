// The options that choose each query's keys by index data: key ranges, a block mask, and key lists.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"
#include "core/visibility.hpp"

namespace heedful::core {

// In this file `token` is a query's place on q's first two axes.
HEEDFUL_RULE CachePlace query_token(const TokenSpan& rows, int32_t query) { return {rows.outer, rows.start + query}; }

struct KeyRanges {
  Matrix<int32_t> first_key;
  Matrix<int32_t> last_key;

  HEEDFUL_RULE explicit operator bool() const { return first_key || last_key; }

  HEEDFUL_RULE KeyRange at(CachePlace token, int32_t len_k) const {
    const int32_t begin = first_key ? clamp(first_key.at(token.outer, token.token), 0, len_k) : 0;
    return {begin, last_key ? clamp(last_key.at(token.outer, token.token), begin - 1, len_k - 1) + 1 : len_k};
  }

  // The keys that both these ranges and the rules show to a query.
  HEEDFUL_RULE VisibleKeys visible(const MaskRules& rules, const TokenSpan& rows, int32_t query, int32_t len_q,
                                   int32_t len_k) const {
    const VisibleKeys keys = visible_keys(rules, query_position(rules, query, len_q, len_k), len_k);
    return overlap(keys, at(query_token(rows, query), len_k));
  }
};

// An int32 tensor with three axes that pick a list, and one along it.
struct IndexLists {
  const int32_t* data = nullptr;
  int64_t strides[3] = {};  // NOLINT(modernize-avoid-c-arrays): the device indexes it
  int64_t entry_stride = 0;

  HEEDFUL_RULE explicit operator bool() const { return data != nullptr; }
  HEEDFUL_RULE Vector<int32_t> at(int64_t first, int64_t second, int64_t third) const {
    return {data + (first * strides[0]) + (second * strides[1]) + (third * strides[2]), entry_stride};
  }
};

// One row of a block mask's squares.
struct BlockRow {
  static constexpr int32_t kFull = -1;  // the pattern of a square that hides nothing

  Vector<int32_t> indices;
  Vector<int32_t> patterns;  // may be absent
  int32_t count;

  HEEDFUL_RULE int32_t pattern(int32_t entry) const { return patterns ? patterns[entry] : kFull; }
};

struct BlockMask {
  static constexpr int32_t kWordKeys = 32;

  IndexLists indices;  // These three are by [sequence, head, row of squares].
  IndexLists pattern_indices;
  IndexLists counts;
  const uint32_t* patterns = nullptr;  // contiguous
  int32_t block_size = 0;
  int32_t block_queries = 0;  // Only the GPU's own squares can be taller than `block_size`.
  int32_t pattern_rows = 0;   // a power of two; the queries take those rows in turn
  int32_t width = 0;
  int32_t key_blocks = 0;
  int32_t pattern_count = 0;
  // There are no patterns. In place of one's index, a square has the bits of its one FP32 bias, or a NaN if it varies.
  bool marks_bias = false;

  HEEDFUL_RULE explicit operator bool() const { return block_size != 0; }
  HEEDFUL_RULE bool varies_by_head() const {
    return (indices.strides[1] | pattern_indices.strides[1] | counts.strides[1]) != 0;
  }

  // The row must pass check_count, and then check_entry for each of its entries, before it is used.
  HEEDFUL_RULE BlockRow row(int32_t sequence, int32_t head, int32_t query) const {
    const int32_t block = query / block_queries;
    return {indices.at(sequence, head, block),
            pattern_indices ? pattern_indices.at(sequence, head, block) : Vector<int32_t>{},
            counts.at(sequence, head, block)[0]};
  }

  HEEDFUL_RULE Fault check_count(int32_t sequence, const BlockRow& row) const {
    return row.count < 0 || row.count > width ? Fault{FaultKind::kBlockCount, sequence, row.count, width} : Fault{};
  }

  HEEDFUL_RULE Fault check_entry(int32_t sequence, const BlockRow& row, int32_t entry) const {
    const int32_t index = row.indices[entry];
    if (index < 0 || index >= key_blocks || (entry > 0 && index <= row.indices[entry - 1]))
      return {FaultKind::kBlockIndex, sequence, index, key_blocks - 1};
    const int32_t pattern = row.pattern(entry);
    if (marks_bias || (pattern >= BlockRow::kFull && pattern < pattern_count)) return {};
    return {FaultKind::kBlockPattern, sequence, pattern, pattern_count - 1};
  }

  // A bit for each of the 32 keys, from a multiple of 32, among which `key` lies.
  HEEDFUL_RULE const uint32_t& word(int32_t pattern, int32_t query, int32_t key) const {
    return pattern_row(pattern, query)[static_cast<uint32_t>(key & (block_size - 1)) / kWordKeys];
  }

  HEEDFUL_RULE const uint32_t* pattern_row(int32_t pattern, int32_t query) const {
    const int64_t row = (int64_t{pattern} * pattern_rows) + (query & (pattern_rows - 1));
    return patterns + (row * (static_cast<uint32_t>(block_size) / kWordKeys));
  }
};

inline constexpr int32_t kMaxListedKeys = 1 << 30;

struct KeyLists {
  static constexpr int32_t kSkipped = -1;

  IndexLists indices;  // by [outer, token, KV head]
  Matrix<int32_t> counts;
  int32_t width = 0;
  int32_t block_size = 1;
  bool name_slots = false;
  bool are_extra = false;  // They are the extra cache's, which changes only the name in a fault.

  HEEDFUL_RULE explicit operator bool() const { return static_cast<bool>(indices); }
  HEEDFUL_RULE int32_t max_keys() const { return width * block_size; }

  HEEDFUL_RULE Vector<int32_t> entries(CachePlace token, int32_t kv_head) const {
    return indices.at(token.outer, token.token, kv_head);
  }
  HEEDFUL_RULE int32_t count(CachePlace token) const { return counts ? counts.at(token.outer, token.token) : width; }

  HEEDFUL_RULE Fault check_count(int32_t sequence, int32_t count) const {
    if (count >= 0 && count <= width) return {};
    return {are_extra ? FaultKind::kExtraCount : FaultKind::kListCount, sequence, count, width};
  }

  // `keys` is how many exist: the sequence's, or the slots of the cache.
  HEEDFUL_RULE Fault check_entry(int32_t sequence, int32_t entry, int32_t keys) const {
    if (entry >= kSkipped && int64_t{entry} * block_size < keys) return {};
    return {are_extra ? FaultKind::kExtraEntry : FaultKind::kListEntry, sequence, entry,
            ceil_div(keys, block_size) - 1};
  }
};

// How many slots a list can name, and where one lies.
HEEDFUL_RULE int32_t count_slots(const HeadTensor& cache) {
  return static_cast<int32_t>(min<int64_t>(int64_t{cache.outers} * cache.tokens, kMaxTokens));
}
HEEDFUL_RULE CachePlace place_of_slot(const HeadTensor& cache, int32_t slot) {
  return {slot / cache.tokens, slot % cache.tokens};
}

// MLA's second cache, with `k` and `v` in the roles that they have in Problem.
struct ExtraCache {
  HeadTensor k;
  HeadTensor v;
  KeyLists lists;

  HEEDFUL_RULE explicit operator bool() const { return static_cast<bool>(lists); }
};

// Where `lists` name slots, every sequence has a len_k of 0, and there are no rules and no ranges.
struct Sparsity {
  KeyRanges ranges;
  BlockMask block_mask;
  KeyLists lists;
  ExtraCache extra;

  HEEDFUL_RULE bool has_lists() const { return lists || extra; }
  HEEDFUL_RULE explicit operator bool() const { return ranges || block_mask || has_lists(); }
};

// These two are for the host, where Problem::sparsity points. The second returns null if the call has no block mask.
HEEDFUL_RULE bool has_lists(const Problem& problem) {
  return problem.sparsity != nullptr && problem.sparsity->has_lists();
}
HEEDFUL_RULE const BlockMask* block_mask_of(const Problem& problem) {
  return problem.sparsity != nullptr && problem.sparsity->block_mask ? &problem.sparsity->block_mask : nullptr;
}

}  // namespace heedful::core
