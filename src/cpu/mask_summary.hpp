// What a mask and a bias do to a row's keys, span by span. A row has a fixed number of spans, so that the summaries of
// a call grow with its queries alone.
#pragma once

#include <array>
#include <cstdint>

#include "core/visibility.hpp"

namespace heedful::cpu {

// Of one row, or of several together. It says nothing of the keys that the rules hide.
class MaskSummary {
 public:
  static constexpr int32_t kSpans = 256;

  MaskSummary() = default;

  // Every key is hidden, until `show` says otherwise.
  static HEEDFUL_RULE MaskSummary empty(int32_t len_k) {
    constexpr int32_t kLogLeastKeys = 5;
    MaskSummary summary;
    summary.log_span_ = kLogLeastKeys;
    while ((len_k - 1) >> summary.log_span_ >= kSpans) ++summary.log_span_;
    return summary;
  }

  // It is one span, with all keys shown.
  static HEEDFUL_RULE MaskSummary unknown(bool is_altered) {
    MaskSummary summary;
    summary.show(0, is_altered);
    return summary;
  }

  // Calls visit(span, its part of `keys`) for each span that has some.
  template <class Visit>
  HEEDFUL_RULE void each_span(core::KeyRange keys, Visit visit) const {
    for (int32_t begin = keys.begin; begin < keys.end;) {
      const int32_t span = begin >> log_span_;
      const auto end = static_cast<int32_t>(core::min<int64_t>((span + int64_t{1}) << log_span_, keys.end));
      visit(span, core::KeyRange{begin, end});
      begin = end;
    }
  }

  // A span is altered if some of its scores are hidden or get a bias.
  HEEDFUL_RULE void show(int32_t span, bool is_altered) {
    set(shown_, span);
    if (is_altered) alter(span);
  }
  HEEDFUL_RULE void alter(int32_t span) { set(altered_, span); }

  HEEDFUL_RULE void add(const MaskSummary& other) {
    for (int word = 0; word < kWords; ++word) {
      shown_[word] |= other.shown_[word];
      altered_[word] |= other.altered_[word];
    }
  }

  // How many of `keys` lie in spans that some row may see.
  HEEDFUL_RULE int32_t count_shown(core::KeyRange keys) const {
    int32_t count = 0;
    each_span(keys, [&](int32_t span, core::KeyRange part) { count += has(shown_, span) ? part.size() : 0; });
    return count;
  }

  // Returns `keys` without the hidden spans at their end. Moving their start would change a sum's order, and so its
  // bits.
  HEEDFUL_RULE core::KeyRange trimmed(core::KeyRange keys) const {
    core::KeyRange rest{keys.begin, keys.begin};
    each_span(keys, [&](int32_t span, core::KeyRange part) {
      if (has(shown_, span)) rest.end = part.end;
    });
    return rest;
  }

  // The longest run of `keys` whose scores stay as they are in every row.
  HEEDFUL_RULE core::KeyRange unaltered(core::KeyRange keys) const {
    core::KeyRange longest;
    int32_t begin = keys.begin;
    each_span(keys, [&](int32_t span, core::KeyRange part) {
      if (has(altered_, span)) begin = part.end;
      if (part.end - begin > longest.size()) longest = {begin, part.end};
    });
    return longest;
  }

 private:
  static constexpr int kWordBits = 64;
  static constexpr int kWords = kSpans / kWordBits;
  using Bits = std::array<uint64_t, kWords>;

  static HEEDFUL_RULE void set(Bits& bits, uint32_t span) {
    bits[span / kWordBits] |= uint64_t{1} << (span % kWordBits);
  }
  static HEEDFUL_RULE bool has(const Bits& bits, uint32_t span) {
    return ((bits[span / kWordBits] >> (span % kWordBits)) & 1U) != 0;
  }

  Bits shown_{};
  Bits altered_{};
  int32_t log_span_ = 31;
};

// One sequence's summaries. A stride is 0 along an axis that the mask and the bias broadcast.
struct MaskSummaries {
  const MaskSummary* rows = nullptr;  // null where they would save nothing
  int64_t head_stride = 0;
  int64_t query_stride = 0;

  HEEDFUL_RULE const MaskSummary& at(int32_t head, int32_t query) const {
    return rows[(head * head_stride) + (query * query_stride)];
  }
};

}  // namespace heedful::cpu
