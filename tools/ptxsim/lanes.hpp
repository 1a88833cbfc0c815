// A warp executes at once, so a value is an array with an element for each lane.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace ptxsim {

inline constexpr int kLanes = 32;

using LaneMask = uint32_t;
inline constexpr LaneMask kAllLanes = ~LaneMask{0};

template <class Value>
using Lanes = std::array<Value, kLanes>;
using Words = Lanes<uint32_t>;

inline bool has_lane(LaneMask mask, int lane) { return ((mask >> lane) & 1U) != 0; }
inline int first_lane(LaneMask mask) { return std::countr_zero(mask); }

template <class Visit>
void each_lane(LaneMask mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1) visit(first_lane(mask));
}

template <class Make>
auto lanes_of(Make make) {
  Lanes<decltype(make(0))> values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = make(lane);
  return values;
}

template <class Test>
LaneMask lanes_where(Test test) {
  static constexpr Words kBits = [] {  // a table lets the loop below be vectorised
    Words bits{};
    for (int lane = 0; lane < kLanes; ++lane) bits[lane] = 1U << lane;
    return bits;
  }();
  LaneMask mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= kBits[lane] & (0U - static_cast<uint32_t>(test(lane)));
  return mask;
}

template <class Value>
bool is_uniform(const Lanes<Value>& values, LaneMask mask) {
  const Value first = values[first_lane(mask)];
  return (lanes_where([&](int lane) { return values[lane] != first; }) & mask) == 0;
}

}  // namespace ptxsim
