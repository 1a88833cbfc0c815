// Faults describe bad index data (lengths, offsets, pages, positions). The CPU reports one at once; a GPU records it.
#pragma once

#include <cstdint>
#include <string>

#include "core/portable.hpp"
#include "heedful/heedful.h"

namespace heedful::core {

// Which argument is bad. `Fault::value` is what it held, and `Fault::limit` the largest value that would work.
enum class FaultKind : int32_t {  // NOLINT(performance-enum-size): a GPU claims the record by an atomic on this word
  kNone = 0,
  kCuSeqlensQ,  // for all cu_seqlens, `sequence` is the entry's index
  kCuSeqlensK,
  kCuSeqlensNew,
  kSeqlensQ,
  kSeqlensK,
  kLeftpadK,
  kCacheRow,
  kCacheFull,  // `value` is the number of slots needed after the append
  kMaxSeqlenQ,
  kMaxSeqlenK,
  kPage,
  kPosition,
  kSlot,  // `sequence` is the token's index
  kSplits,
  kStalePlan,  // `value` is the length now, `limit` the length planned for
  kSharedRow,  // here and for kSharedPage, `value` is the other sequence that appends to the slot
  kSharedPage,
  kKeyScale,  // for all scales, `value` is the scale's bits, and `limit` the KV head
  kValueScale,
  kLatentScale,
  kSharedWorkspace,
  kBlockCount,
  kBlockIndex,
  kBlockPattern,
  kListCount,
  kListEntry,
  kExtraCount,
  kExtraEntry,
};

struct Fault {
  FaultKind kind = FaultKind::kNone;
  int32_t sequence = 0;
  int32_t value = 0;
  int32_t limit = 0;

  HEEDFUL_RULE explicit operator bool() const { return kind != FaultKind::kNone; }
};
static_assert(sizeof(Fault) == sizeof(heedful_error_record));

// Names the argument, the sequence, what came and what would work.
std::string describe(const Fault& fault);

}  // namespace heedful::core
