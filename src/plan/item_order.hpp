// The order in which a queue hands out items, each of which is one group of one task (task.hpp).
//
// The tasks of one group read the same K and V. Groups therefore run in sections, each small enough for its K and V to
// stay in L2. Within a section the tasks run in order.
#pragma once

#include <cstdint>

#include "plan/divisor.hpp"

namespace heedful::plan {

struct ItemPlace {
  int32_t group;
  int32_t task;
};

class ItemOrder {
 public:
  ItemOrder() = default;

  // The one short section goes first, so that the last has enough items to end all CTAs together.
  HEEDFUL_RULE ItemOrder(int32_t groups, int32_t tasks, int32_t section_groups)
      : items_(groups * tasks),
        section_groups_(core::clamp(section_groups, 1, core::max(groups, 1))),
        section_items_(section_groups_.value() * core::max(tasks, 1)),
        short_groups_(section_groups_.remainder(groups)),
        short_items_(short_groups_ * tasks),
        short_divisor_(core::max(short_groups_, 1)) {}

  HEEDFUL_RULE int32_t items() const { return items_; }

  HEEDFUL_RULE ItemPlace place(int32_t index) const {
    if (index < short_items_) return {short_divisor_.remainder(index), short_divisor_.quotient(index)};
    const int32_t section = section_items_.quotient(index - short_items_);
    const int32_t in_section = section_items_.remainder(index - short_items_);
    return {short_groups_ + (section * section_groups_.value()) + section_groups_.remainder(in_section),
            section_groups_.quotient(in_section)};
  }

 private:
  int32_t items_;
  Divisor section_groups_;
  Divisor section_items_;
  int32_t short_groups_;
  int32_t short_items_;
  Divisor short_divisor_;
};

}  // namespace heedful::plan
