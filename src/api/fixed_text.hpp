// Text for the character arrays of the C ABI.
#pragma once

#include <span>
#include <string_view>

namespace heedful::api {

// Cuts the text to fit, and always terminates it.
inline void copy_text(std::span<char> destination, std::string_view text) noexcept {
  destination[text.copy(destination.data(), destination.size() - 1)] = '\0';
}

}  // namespace heedful::api
