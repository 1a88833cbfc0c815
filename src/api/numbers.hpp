// Checks of options that are plain numbers.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include "core/error.hpp"
#include "core/portable.hpp"

namespace heedful::api {

inline bool is_given(const heedful_optional_int& option) { return option.present != 0 || option.value != 0; }
inline bool is_given(const heedful_optional_real& option) { return option.present != 0 || option.value != 0; }

// Of a heedful_optional_int or heedful_optional_real. A value without `present` would be ignored, so it is refused.
template <class Optional>
bool is_present(const char* name, const Optional& option) {
  if (option.present == 0 && option.value != 0) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, name, ": got the value ", option.value,
               " with `present` 0; set both or neither");
  }
  return option.present != 0;
}

// No length exceeds kMaxTokens, so any larger count of tokens means the same.
inline int32_t count_at_least(const char* name, int64_t value, int32_t lower) {
  if (value < lower) core::fail(HEEDFUL_INVALID_ARGUMENT, name, ": got ", value, "; it must be at least ", lower);
  return static_cast<int32_t>(std::min<int64_t>(value, core::kMaxTokens));
}

inline std::optional<int32_t> count_at_least(const char* name, const heedful_optional_int& option, int32_t lower) {
  if (!is_present(name, option)) return std::nullopt;
  return count_at_least(name, option.value, lower);
}

inline std::optional<float> finite_float(const char* name, const heedful_optional_real& option) {
  if (!is_present(name, option)) return std::nullopt;
  if (std::isnan(option.value) || std::abs(option.value) > core::kLargestFloat) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, name, ": got ", option.value, "; it must be finite as a float32");
  }
  return static_cast<float>(option.value);
}

// Refuses an option that this call would otherwise ignore.
inline void forbid(bool given, const char* name, const char* reason) {
  if (given) core::fail(HEEDFUL_INVALID_ARGUMENT, name, ": ", reason);
}

}  // namespace heedful::api
