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

// A __global__ function of one parameter. Under PDL it may start while the stream's previous kernel is still running,
// so it calls arch::pdl_wait before it touches memory that an earlier kernel may use.
struct Kernel {
  const void* entry;
  uint32_t threads;
  uint32_t shared_bytes;
  mutable std::atomic<uint64_t> prepared_contexts{0};  // a bit per context, set once the shared memory limit is raised
  mutable std::atomic<uint64_t> pdl_contexts{0};       // a bit per context whose code is sm_90 or later, as PDL needs
};

struct Grid {
  uint32_t ctas = 1;
  uint32_t cluster = 1;
  uint32_t rows = 1;          // gridDim.y; `ctas` is gridDim.x
  uint32_t threads = 0;       // 0 for the kernel's own number, or else a smaller one
  uint32_t shared_bytes = 0;  // likewise
  bool uses_pdl = true;       // without PDL, no CTA waits on an SM that the previous kernel left free
};

void launch_untyped(const Kernel& kernel, Grid grid, const core::Execution& execution, const void* parameter);

template <class Parameters>
void launch(const Kernel& kernel, Grid grid, const core::Execution& execution, const Parameters& parameters) {
  launch_untyped(kernel, grid, execution, &parameters);
}

struct alignas(64) TensorMap {
  std::array<uint64_t, 16> opaque;

  // On Blackwell, if a map's sizes span 128 KB, TMA assumes that so much is readable from the base on, and faults if it
  // is not. Clearing bit 85 is the remedy in NVIDIA's notes on driver 595.71.05.
  void allow_small_memory() { opaque[1] &= ~(uint64_t{1} << 21U); }
};

// A TMA tensor map of five axes, innermost first. Boxes land in shared memory with the 128-byte swizzle, and read zeros
// out of bounds.
struct TensorMapShape {
  const void* base;
  int32_t element_bytes;
  std::array<uint64_t, 5> sizes;
  std::array<uint64_t, 4> byte_strides;  // of axes 1 to 4
  std::array<uint32_t, 5> box;
};

TensorMap encode_tensor_map(const TensorMapShape& shape);

}  // namespace heedful::gpu
