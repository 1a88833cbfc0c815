// The table of back ends, and the choice among them.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "core/backend.hpp"

namespace heedful::api {

struct BackendEntry {
  const char* name;
  int32_t device_kind;
  const core::Backend& (*instance)();  // null if it is not in this build
  bool only_by_name = false;           // never the default
};

// For any one device, the later of two defaults that run on it is the faster.
std::span<const BackendEntry> backend_table();

// Why a back end cannot run on a device of its kind. Empty if it can.
std::string why_unusable(const BackendEntry& entry, int32_t device);

// Where a call runs.
struct Target {
  const core::Backend& backend;
  const char* name;
  int32_t device;
};

// The back end that `execution` or the environment names, else the fastest for the device.
Target choose_target(const heedful_execution& execution, heedful_device device);

core::Execution backend_execution(const heedful_execution& execution, const Target& target);

}  // namespace heedful::api
