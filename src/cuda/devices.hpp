// The visible GPUs, as the API sees them. This file needs no CUDA header.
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
  size_t shared_bytes = 0;  // shared memory per SM
  size_t l2_bytes = 0;
  float megahertz = 0;
  float dram_bytes_per_microsecond = 0;  // the peak

  // The shared memory that the driver reserves for each CTA.
  size_t reserved_bytes() const { return compute_capability < 80 ? 0 : 1024; }
  size_t max_cta_bytes() const { return shared_bytes - reserved_bytes(); }
};

struct Devices {
  std::vector<Device> list;
  std::string why_none;  // the CUDA runtime's error message, if the list is empty
};

// The list is queried once. A missing driver makes it empty, and does not throw.
const Devices& devices();

core::Fault* create_error_record(int32_t device);
void destroy_error_record(core::Fault* record);
// Waits for the device, then returns the record's contents and clears it.
core::Fault take_recorded_fault(int32_t device, core::Fault* record);

// The record of the device's current context, made at its first use.
core::Fault* context_record(int32_t device);
// Those records of the device that have not gone with their contexts.
std::vector<core::Fault*> living_context_records(int32_t device);

}  // namespace heedful::gpu
