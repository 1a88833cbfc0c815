// Every use of the CUDA runtime and driver goes through here and devices.hpp, so that a simulator can stand in.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "core/backend.hpp"

namespace heedful::gpu {

// Makes a device current, and restores the caller's context afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(int32_t device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  void* previous_context_ = nullptr;
  bool switched_ = false;
};

// A __global__ function of one parameter. It may start while the stream's previous kernel is still running, so it
// calls arch::pdl_wait before it touches memory that an earlier one may use.
struct Kernel {
  const void* entry;
  uint32_t threads;
  uint32_t shared_bytes;
  mutable std::atomic<uint64_t> prepared_devices{0};  // a bit each, once its shared memory limit is raised
  mutable std::atomic<uint64_t> pdl_devices{0};       // where it was compiled for Hopper; older code never starts early
};

struct Grid {
  uint32_t ctas = 1;
  uint32_t cluster = 1;
  uint32_t rows = 1;          // of `ctas` each
  uint32_t shared_bytes = 0;  // if fewer than the kernel's
  bool uses_pdl = true;       // else its blocks never wait on SMs that the previous kernel left free
};

void launch_untyped(const Kernel& kernel, Grid grid, const core::Execution& execution, const void* parameter);

template <class Parameters>
void launch(const Kernel& kernel, Grid grid, const core::Execution& execution, const Parameters& parameters) {
  launch_untyped(kernel, grid, execution, &parameters);
}

struct alignas(64) TensorMap {
  std::array<uint64_t, 16> opaque;

  // For Blackwell. Where a map's sizes span 128 KB, its TMA takes that much from the base on to be readable,
  // and faults if it is not. Clearing bit 85 is the remedy in NVIDIA's notes on driver 595.71.05.
  void allow_small_memory() { opaque[1] &= ~(uint64_t{1} << 21U); }
};

// Five axes, innermost first. Boxes land in shared memory with the 128-byte swizzle, and read zeros out of bounds.
struct TensorMapShape {
  const void* base;
  int32_t element_bytes;
  std::array<uint64_t, 5> sizes;
  std::array<uint64_t, 4> byte_strides;  // of axes 1 to 4
  std::array<uint32_t, 5> box;
};

TensorMap encode_tensor_map(const TensorMapShape& shape);

}  // namespace heedful::gpu
