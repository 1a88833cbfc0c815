// The one exception inside the library. The C ABI turns it into a status and a message.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "heedful/heedful.h"

namespace heedful::core {

class Error : public std::runtime_error {
 public:
  Error(heedful_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  heedful_status status() const { return status_; }

 private:
  heedful_status status_;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// A message begins with the argument's name and a colon, then says what came and what would work.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(heedful_status status, const Parts&... parts) {
  throw Error(status, concat(parts...));
}

}  // namespace heedful::core
