// The boundary of the C ABI: no exception crosses it.
#pragma once

#include "heedful/heedful.h"

namespace heedful::api {

// Keeps the message of the exception being handled for heedful_last_error, and returns its status.
heedful_status record_current_exception() noexcept;

template <class Body>
heedful_status guarded(const Body& body) noexcept {
  try {
    body();
    return HEEDFUL_OK;
  } catch (...) {
    return record_current_exception();
  }
}

}  // namespace heedful::api
