// The GPUs of this machine, as the API sees them. Needs no CUDA header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/fault.hpp"

namespace heedful::gpu {

struct Device {
  std::string name;
  int32_t compute_capability = 0;  // 90 for 9.0
  int32_t sms = 0;
  size_t memory_bytes = 0;
  size_t shared_bytes = 0;  // of an SM

  // What the driver keeps of it for each block.
  size_t reserved_bytes() const { return compute_capability < 80 ? 0 : 1024; }
  size_t max_cta_bytes() const { return shared_bytes - reserved_bytes(); }
};

struct Devices {
  std::vector<Device> list;
  std::string why_none;  // the runtime's words, where the list is empty
};

// Queried once. Never throws for want of a driver.
const Devices& devices();

core::Fault* create_error_record(int32_t device);
void destroy_error_record(core::Fault* record);
// Waits for the device, then returns the record's contents and clears it.
core::Fault take_recorded_fault(int32_t device, core::Fault* record);

}  // namespace heedful::gpu
