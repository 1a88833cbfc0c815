#include "core/fault.hpp"

#include <bit>

#include "core/error.hpp"

namespace heedful::core {
namespace {

std::string describe_offset(const char* name, const Fault& fault) {
  const std::string got = concat(name, ": entry ", fault.sequence, " is ", fault.value);
  if (fault.sequence == 0) return got + "; the first entry must be 0";
  return concat(got, "; it must be at least the entry before it, and at most ", fault.limit, ", the tensor's tokens");
}

// "name: sequence 3 has `what` 70; expected 0 to 64, `reason`".
std::string describe_range(const char* name, const char* what, const Fault& fault, const char* reason) {
  const std::string got = concat(name, ": sequence ", fault.sequence, " has ", what, " ", fault.value);
  if (fault.limit < 0) return got + ", but there are none at all";
  return concat(got, "; expected 0 to ", fault.limit, ", ", reason);
}

std::string describe_shared_slot(const char* name, const Fault& fault) {
  const std::string who = fault.value == fault.sequence ? "twice" : concat("as does sequence ", fault.value);
  return concat(name, ": sequence ", fault.sequence, " appends to a slot ", who,
                "; each new token needs a slot of its own, and padding needs a seqlens_q of 0");
}

std::string describe_scale(const char* name, const Fault& fault) {
  return concat(name, ": sequence ", fault.sequence, " has ", std::bit_cast<float>(fault.value), " for KV head ",
                fault.limit, "; an append divides by it, so it must be finite, and neither 0 nor subnormal");
}

std::string describe_entry(const char* name, const Fault& fault, const char* minus_one) {
  const std::string others = fault.limit < 0 ? "" : concat(", or 0 to ", fault.limit);
  return concat(name, ": sequence ", fault.sequence, " has entry ", fault.value, "; expected -1 for ", minus_one,
                others);
}

}  // namespace

std::string describe(const Fault& fault) {
  switch (fault.kind) {
    case FaultKind::kNone: return "no fault";
    case FaultKind::kCuSeqlensQ: return describe_offset("cu_seqlens_q", fault);
    case FaultKind::kCuSeqlensK: return describe_offset("cu_seqlens_k", fault);
    case FaultKind::kCuSeqlensNew: return describe_offset("cu_seqlens_new", fault);
    case FaultKind::kSeqlensQ: return describe_range("seqlens_q", "length", fault, "its rows of q");
    case FaultKind::kSeqlensK: return describe_range("seqlens_k", "length", fault, "its capacity in the cache");
    case FaultKind::kLeftpadK: return describe_range("leftpad_k", "padding", fault, "its slots in use");
    case FaultKind::kCacheRow: return describe_range("cache_rows", "row", fault, "the rows of the cache or page table");
    case FaultKind::kPage: return describe_range("page_table", "page", fault, "the pages of the cache");
    case FaultKind::kPosition: return describe_range("rotary", "position", fault, "the positions in its tables");
    case FaultKind::kMaxSeqlenQ:
      return describe_range("max_seqlen_q", "query length", fault,
                            "the least of max_seqlen_q and the rows of any mask, tree_mask or bias");
    case FaultKind::kMaxSeqlenK:
      return describe_range("max_seqlen_k", "key length", fault,
                            "the least of max_seqlen_k and the columns of any mask or bias");
    case FaultKind::kCacheFull:
      return concat("append: sequence ", fault.sequence, " would fill ", fault.value,
                    " slots, counting seqlens_k; its capacity in the cache is ", fault.limit);
    case FaultKind::kSlot:
      return concat("slots: token ", fault.sequence, " has slot ", fault.value, "; expected 0 to ", fault.limit,
                    ", or -1 to skip it");
    case FaultKind::kSplits:
      return concat("splits: sequence ", fault.sequence, " has ", fault.value, "; expected 1 to ", fault.limit);
    case FaultKind::kStalePlan:
      return concat("plan: sequence ", fault.sequence, " has length ", fault.value, ", but the plan was made for ",
                    fault.limit, "; update the plan when lengths change");
    case FaultKind::kSharedRow: return describe_shared_slot("cache_rows", fault);
    case FaultKind::kSharedPage: return describe_shared_slot("page_table", fault);
    case FaultKind::kKeyScale: return describe_scale("k_scale", fault);
    case FaultKind::kValueScale: return describe_scale("v_scale", fault);
    case FaultKind::kLatentScale: return describe_scale("kv_scale", fault);
    case FaultKind::kSharedWorkspace:
      return "workspace: two calls used it at the same time, so results since the last check may be wrong; give each "
             "stream its own";
    case FaultKind::kBlockCount: return describe_range("block_mask.counts", "count", fault, "the width of its indices");
    case FaultKind::kBlockIndex:
      return describe_range("block_mask.indices", "entry", fault, "and more than the entry before it");
    case FaultKind::kBlockPattern: return describe_entry("block_mask.pattern_indices", fault, "a full square");
    case FaultKind::kListCount: return describe_range("key_lists.counts", "count", fault, "the width of its indices");
    case FaultKind::kListEntry: return describe_entry("key_lists.indices", fault, "no key");
    case FaultKind::kExtraCount:
      return describe_range("extra_cache.counts", "count", fault, "the width of its indices");
    case FaultKind::kExtraEntry: return describe_entry("extra_cache.indices", fault, "no key");
  }
  return "errors: the record holds nothing that heedful wrote; zero it before its first use";
}

}  // namespace heedful::core
