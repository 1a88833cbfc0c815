// The keys of one query in a call with key lists or an extra cache.
#pragma once

#include <cstdint>

#include "core/sparsity.hpp"

namespace heedful::cpu {

struct Sequence;

// It has no initial value, since every task has room for two tiles of these, and most never use them.
struct Slot {
  int32_t outer;
  int32_t token;
  bool is_extra;  // It lies in the extra cache.

  static HEEDFUL_RULE Slot at(core::CachePlace place, bool is_extra) { return {place.outer, place.token, is_extra}; }
  HEEDFUL_RULE core::CachePlace place() const { return {outer, token}; }
};

// A query has a row of *places*: one for each key that an entry of its list could name, and then one for each entry of
// its extra list. A place is vacant if its entry is -1, or if its key is hidden or does not exist. Without a list, the
// query's window is its one entry.
class ListedKeys {
 public:
  ListedKeys() = default;
  // Throws at the first fault in the query's counts, its entries, or the pages that they reach.
  ListedKeys(const core::Problem& problem, const Sequence& sequence, int32_t query);

  HEEDFUL_RULE const Sequence& sequence() const { return *sequence_; }
  HEEDFUL_RULE int32_t places() const { return first_places_ + extra_places_; }

  // Takes places from the start of `left` until it has found `room` keys, or none is left. Returns how many it found.
  int gather(int32_t kv_head, core::KeyRange& left, Slot* slots, int room) const;

 private:
  int32_t list_heads() const;
  int32_t check_entries(const core::KeyLists& lists, int32_t heads, int32_t keys) const;
  void check_pages() const;
  int gather_first(int32_t kv_head, core::KeyRange& left, Slot* slots, int room) const;

  const core::Problem* problem_ = nullptr;
  const Sequence* sequence_ = nullptr;
  core::CachePlace token_;
  core::VisibleKeys visible_;  // or all slots, if the list names slots
  int32_t entry_places_ = 0;
  int32_t first_places_ = 0;  // for the first cache
  int32_t extra_places_ = 0;
};

}  // namespace heedful::cpu
