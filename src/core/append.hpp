// Checks of an append beyond its lengths and pages: its scales, and whether two new tokens go to one cache slot.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"

namespace heedful::core {

// An append can divide only by a normal number. The test reads the bits, so flush-to-zero does not affect it.
HEEDFUL_RULE bool is_divisor(float scale) {
  const uint32_t exponent = (__builtin_bit_cast(uint32_t, scale) >> 23U) & 0xFFU;
  return exponent != 0 && exponent != 0xFFU;
}

HEEDFUL_RULE Fault check_divisors(const Factor& k_scale, const Factor& v_scale, bool is_mla, int32_t sequence,
                                  int32_t kv_head) {
  const float key_scale = k_scale.at(sequence, kv_head);
  const float scale = is_divisor(key_scale) ? v_scale.at(sequence, kv_head) : key_scale;
  if (is_divisor(scale)) return {};
  const FaultKind kind = is_divisor(key_scale) ? FaultKind::kValueScale : FaultKind::kKeyScale;
  return {is_mla ? FaultKind::kLatentScale : kind, sequence, __builtin_bit_cast(int32_t, scale), kv_head};
}

// Sequences have slots of their own unless the caller picks their rows or pages.
HEEDFUL_RULE bool may_share_slots(const Batching& batching) { return batching.page_table || batching.cache_rows; }

// The fault of two new tokens that go to one slot. `other` may be `sequence` itself, if its row repeats a page.
HEEDFUL_RULE Fault shared_slot_fault(int32_t sequence, int32_t other, bool have_one_row) {
  return {have_one_row && sequence != other ? FaultKind::kSharedRow : FaultKind::kSharedPage, sequence, other, 0};
}

// A plan also serves layers whose rows and pages differ from its own, so a call confirms what the plan found.
HEEDFUL_RULE Fault confirm_clash(const Batching& batching, int32_t index, const Sequence& sequence, SlotClash clash) {
  if (clash.other == SlotClash::kNone || clash.token >= sequence.appended.count) return {};
  const int32_t row = batching.cache_rows ? batching.cache_rows[clash.other] : clash.other;
  if (row < 0 || row >= batching.k_rows || clash.other_slot >= batching.k_slots) return {};
  const CachePlace own = locate_slot(batching, sequence.slots, sequence.used_slots + clash.token);
  const CachePlace other = locate_slot(batching, {.outer = row}, clash.other_slot);
  return own == other ? shared_slot_fault(index, clash.other, row == sequence.slots.outer) : Fault{};
}

}  // namespace heedful::core
