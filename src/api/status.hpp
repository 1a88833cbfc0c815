// The boundary of the C ABI: no exception crosses it.
#pragma once

#include "api/versioned.hpp"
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

// Runs operation(args, execution) on this version's form of both structs.
template <class Args>
heedful_status run_operation(void (*operation)(const Args&, const heedful_execution&), const Args* args,
                             const heedful_execution* execution) noexcept {
  return guarded([&] { operation(*Versioned("args", &required("args", args)), *Versioned("execution", execution)); });
}

}  // namespace heedful::api
