#include "cpu/listed_keys.hpp"

#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "cpu/index_data.hpp"

namespace heedful::cpu {

ListedKeys::ListedKeys(const core::Problem& problem, const Sequence& sequence, int32_t query)
    : problem_(&problem),
      sequence_(&sequence),
      token_(core::query_token(sequence.rows, query)),
      visible_(sequence.visible(problem, query)) {
  const core::KeyLists& lists = problem.sparsity->lists;
  if (lists) {
    const int32_t keys = lists.name_slots ? core::count_slots(problem.v) : sequence.len_k;
    if (lists.name_slots) visible_ = {{}, {0, keys}};
    entry_places_ = std::min(lists.block_size, keys);
    first_places_ = check_entries(lists, list_heads(), keys) * entry_places_;
    if (problem.batching.page_table) check_pages();
  } else {
    first_places_ = entry_places_ = visible_.window.size();
  }
  if (const core::ExtraCache& extra = problem.sparsity->extra) {
    extra_places_ = check_entries(extra.lists, 1, core::count_slots(extra.v));
  }
  if (extra_places_ > core::kMaxTokens - first_places_) {
    core::fail(HEEDFUL_UNSUPPORTED, "extra_cache: it gives a query of sequence ", sequence.index, " ", extra_places_,
               " keys beside its ", first_places_, "; a query may have ", core::kMaxTokens, " in all");
  }
}

int32_t ListedKeys::list_heads() const { return lists_vary_by_head(*problem_) ? problem_->shape.kv_heads : 1; }

// Returns how many entries are in use, less those at the end that every head skips.
int32_t ListedKeys::check_entries(const core::KeyLists& lists, int32_t heads, int32_t keys) const {
  const int32_t count = lists.count(token_);
  reject(lists.check_count(sequence_->index, count));
  int32_t used = 0;
  for (int32_t head = 0; head < heads; ++head) {
    const core::Vector<int32_t> entries = lists.entries(token_, head);
    for (int32_t entry = 0; entry < count; ++entry) {
      if (const core::Fault fault = lists.check_entry(sequence_->index, entries[entry], keys)) reject(fault);
    }
    int32_t end = count;
    while (end > used && entries[end - 1] == core::KeyLists::kSkipped) --end;
    used = std::max(used, end);
  }
  return used;
}

void ListedKeys::check_pages() const {
  std::array<Slot, 128> slots{};
  for (int32_t head = 0; head < list_heads(); ++head) {
    for (core::KeyRange left{0, first_places_}; left.size() > 0;) {
      for (const Slot& slot : std::span(slots).first(gather_first(head, left, slots.data(), slots.size()))) {
        if (const core::Fault fault = core::check_page(problem_->batching, sequence_->index, slot.outer)) reject(fault);
      }
    }
  }
}

int ListedKeys::gather(int32_t kv_head, core::KeyRange& left, Slot* slots, int room) const {
  int found = gather_first(kv_head, left, slots, room);
  const core::ExtraCache& extra = problem_->sparsity->extra;
  for (; found < room && left.size() > 0; ++left.begin) {
    const int32_t entry = extra.lists.entries(token_, 0)[left.begin - first_places_];
    if (entry != core::KeyLists::kSkipped) slots[found++] = Slot::at(core::place_of_slot(extra.v, entry), true);
  }
  return found;
}

int ListedKeys::gather_first(int32_t kv_head, core::KeyRange& left, Slot* slots, int room) const {
  const int32_t end = std::min(left.end, first_places_);
  if (left.begin >= end) return 0;
  // These copies cannot alias the slots.
  const core::KeyLists lists = problem_->sparsity->lists;
  const core::Batching batching = problem_->batching;
  const core::VisibleKeys visible = visible_;
  const core::Vector<int32_t> entries = lists.entries(token_, kv_head);
  const auto locate = [&](int32_t key) {
    return lists.name_slots ? core::place_of_slot(problem_->v, key)
                            : core::locate_slot(batching, sequence_->slots, sequence_->leftpad + key);
  };

  int32_t place = left.begin;
  int32_t entry = place / entry_places_;
  int32_t within = place % entry_places_;
  int found = 0;
  for (; place < end && found < room; ++place) {
    // The keys of -1 are negative, and so hidden. Those past 2^31 wrap round to negative ones too.
    const int32_t first = lists ? entries[entry] * lists.block_size : visible.window.begin;
    const auto key = static_cast<int32_t>(int64_t{first} + within);
    if (visible.contains(key)) slots[found++] = Slot::at(locate(key), false);
    if (++within == entry_places_) {
      within = 0;
      ++entry;
    }
  }
  left.begin = place;
  return found;
}

}  // namespace heedful::cpu
