// Which keys a query sees by the causal, window, sink and chunk rules: at most two intervals.
#pragma once

#include <cstdint>

#include "core/problem.hpp"

namespace heedful::core {

// Keys begin .. end - 1, with 0 <= begin <= end.
struct KeyRange {
  int32_t begin = 0;
  int32_t end = 0;

  HEEDFUL_RULE int32_t size() const { return end - begin; }
  HEEDFUL_RULE bool contains(int32_t key) const { return key >= begin && key < end; }
};

HEEDFUL_RULE KeyRange overlap(KeyRange a, KeyRange b) {
  const int32_t begin = max(a.begin, b.begin);
  return {begin, max(begin, min(a.end, b.end))};
}

// `sinks` lies wholly before `window`. Sink tokens that the window covers belong to `window`.
struct VisibleKeys {
  KeyRange sinks;
  KeyRange window;

  HEEDFUL_RULE bool contains(int32_t key) const { return window.contains(key) || sinks.contains(key); }
};

HEEDFUL_RULE VisibleKeys overlap(const VisibleKeys& keys, KeyRange range) {
  return {overlap(keys.sinks, range), overlap(keys.window, range)};
}

// Calls body(rules). Where every query sees from key 0, the compiler is told so, and drops most of the arithmetic.
template <class Body>
HEEDFUL_RULE auto with_simplified(const MaskRules& rules, Body body) {
  if (rules.is_local()) return body(rules);
  return body(MaskRules{.right = rules.right, .align_start = rules.align_start});
}

// Where a query stands among the keys. Negative when there are more queries than keys.
HEEDFUL_RULE int32_t query_position(const MaskRules& rules, int32_t query, int32_t len_q, int32_t len_k) {
  return rules.align_start ? query : query + (len_k - len_q);
}

// Neither end of the window ever falls as the position grows.
HEEDFUL_RULE VisibleKeys visible_keys(const MaskRules& rules, int32_t position, int32_t len_k) {
  int64_t first = 0;
  int64_t end = position + rules.right + 1;
  if (rules.chunk != 0) {
    if (position < 0) return {};
    first = position - (position % rules.chunk);
    end = min(end, first + rules.chunk);
  }
  const auto last = static_cast<int32_t>(clamp<int64_t>(end, 0, len_k));
  if (!rules.is_local()) return {{}, {0, last}};
  const auto floor = static_cast<int32_t>(min<int64_t>(first, last));
  const auto begin = static_cast<int32_t>(clamp<int64_t>(position - rules.left, floor, last));
  return {{floor, clamp(rules.sink_tokens, floor, begin)}, {begin, last}};
}

// How many queries past its own the result of sliding_window stays valid for.
inline constexpr int32_t kMaxSlide = 1024;

// Without chunks, a window slides one key per query. Returns its ends before they are clamped to the keys that exist.
HEEDFUL_RULE KeyRange sliding_window(const MaskRules& rules, int32_t position, int32_t len_k) {
  return {static_cast<int32_t>(clamp<int64_t>(position - rules.left, -kMaxSlide, len_k)),
          static_cast<int32_t>(clamp<int64_t>(position + rules.right + 1, -kMaxSlide, len_k))};
}

// Exactly the keys that some query at positions first .. last sees. Others may hold anything, and are never read.
HEEDFUL_RULE VisibleKeys reachable_keys(const MaskRules& rules, int32_t first, int32_t last, int32_t len_k) {
  VisibleKeys keys = visible_keys(rules, first, len_k);
  keys.window.end = visible_keys(rules, last, len_k).window.end;
  return keys;
}

// The keys that any query of the sequence sees.
HEEDFUL_RULE VisibleKeys sequence_keys(const MaskRules& rules, int32_t len_q, int32_t len_k) {
  if (len_q == 0) return {};
  return reachable_keys(rules, query_position(rules, 0, len_q, len_k), query_position(rules, len_q - 1, len_q, len_k),
                        len_k);
}

// The keys that every query at positions first .. last has in its window: tiles inside need no masking.
HEEDFUL_RULE KeyRange common_keys(const MaskRules& rules, int32_t first, int32_t last, int32_t len_k) {
  const int32_t end = visible_keys(rules, first, len_k).window.end;
  return {min(visible_keys(rules, last, len_k).window.begin, end), end};
}

}  // namespace heedful::core
