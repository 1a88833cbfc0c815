// Which keys a query sees, by docs/semantics.md. These throw at bad index data, which the call should have refused.
#pragma once

#include <cstdint>
#include <vector>

#include "call.hpp"

namespace heedful::test {

struct Query {
  int64_t sequence;
  int64_t index;  // in its sequence
  Token token;
  int64_t head;
  int64_t kv_head;
  int64_t position;
  int64_t len_q;
  int64_t len_k;  // or the cache's slots, if the lists name those
};

inline bool lists_slots(const Call& call) { return given(call.key_lists.indices) && call.key_lists.slots != 0; }

// A key comes as often as it counts.
std::vector<int64_t> visible_keys(const Call& call, const Query& query);
std::vector<int64_t> extra_slots(const Call& call, const Query& query, int64_t slots);

}  // namespace heedful::test
