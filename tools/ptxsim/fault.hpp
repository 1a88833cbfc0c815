// How the simulator reports. Each level that a fault passes through says where it happened.
#pragma once

#include <cstdint>
#include <ostream>

#include "core/error.hpp"
#include "ptxsim/ptxsim.hpp"

namespace ptxsim {

using heedful::core::concat;

struct Hex {
  uint64_t value;

  friend std::ostream& operator<<(std::ostream& text, Hex hex) {
    return text << "0x" << std::hex << hex.value << std::dec;
  }
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Fault(concat(parts...));
}

}  // namespace ptxsim
