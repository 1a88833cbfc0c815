// Division by a number that is known before a launch. A GPU's own division takes 25 instructions.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace heedful::plan {

// It multiplies and shifts, after Granlund and Montgomery, and is exact for every int32_t that is not negative.
class Divisor {
 public:
  Divisor() = default;

  HEEDFUL_RULE explicit Divisor(int32_t value) : value_(value), shift_(0) {
    const auto wide = static_cast<uint64_t>(value);
    while ((uint64_t{1} << shift_) < wide) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - wide) << 32U) / wide) + 1;
  }

  // Returns the least power of two from `value` on, in a few instructions.
  static HEEDFUL_RULE Divisor power_of_two_from(int32_t value) {
    Divisor divisor{};
    HEEDFUL_ONE_COPY
    for (divisor.value_ = 1; divisor.value_ < value; divisor.value_ *= 2) ++divisor.shift_;
    return divisor;
  }

  HEEDFUL_RULE int32_t value() const { return value_; }

  HEEDFUL_RULE int32_t quotient(int32_t number) const {
    const auto bits = static_cast<uint32_t>(number);
    return static_cast<int32_t>((static_cast<uint32_t>((uint64_t{bits} * multiplier_) >> 32U) + bits) >> shift_);
  }

  HEEDFUL_RULE int32_t remainder(int32_t number) const { return number - (quotient(number) * value_); }

 private:
  int32_t value_;
  uint32_t multiplier_;
  uint32_t shift_;
};

}  // namespace heedful::plan
