// Bad index data: found at once on the CPU, and recorded for later on a GPU.
#pragma once

#include <cstdint>
#include <string>

#include "core/portable.hpp"
#include "heedful/heedful.h"

namespace heedful::core {

// What is at fault. `Fault::value` came, and `Fault::limit` is the most that would work.
enum class FaultKind : int32_t {  // NOLINT(performance-enum-size): a GPU claims the record by an atomic on this word
  kNone = 0,
  kCuSeqlensQ,  // for these three, `sequence` is the entry's index
  kCuSeqlensK,
  kCuSeqlensNew,
  kSeqlensQ,
  kSeqlensK,
  kLeftpadK,
  kCacheRow,
  kCacheFull,  // slots needed after the append
  kMaxSeqlenQ,
  kMaxSeqlenK,
  kPage,
  kPosition,
  kSlot,  // `sequence` is the token's index
  kSplits,
  kStalePlan,  // `value` is the length now, `limit` the length planned for
  kSharedRow,  // for these two, `value` is the other sequence that appends to the slot
  kSharedPage,
  kKeyScale,  // for these three, `value` is the scale's bits, and `limit` the KV head
  kValueScale,
  kLatentScale,
  kSharedWorkspace,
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
