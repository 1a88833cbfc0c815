// Which GPUs there are, in a build with or without CUDA.
#pragma once

#include <cstdint>
#include <string>

#include "core/error.hpp"
#include "cuda/devices.hpp"

namespace heedful::api {

#ifdef HEEDFUL_WITH_CUDA
inline constexpr bool kWithCuda = true;
inline const gpu::Devices& gpus() { return gpu::devices(); }
#else
inline constexpr bool kWithCuda = false;
inline const gpu::Devices& gpus() {
  static const gpu::Devices kNone{{}, "heedful was built for the CPU alone, because " HEEDFUL_WHY_NOT_BUILT};
  return kNone;
}
#endif

inline int32_t gpu_count() { return static_cast<int32_t>(gpus().list.size()); }
inline bool has_gpu(int32_t index) { return index >= 0 && index < gpu_count(); }

inline std::string why_no_gpu(int32_t index) {
  if (gpu_count() == 0) return core::concat("no GPU can be used: ", gpus().why_none);
  return core::concat("there is no cuda:", index, "; the last GPU is cuda:", gpu_count() - 1);
}

inline void require_gpu(int32_t index) {
  if (!has_gpu(index)) core::fail(HEEDFUL_UNSUPPORTED, "device: got cuda:", index, ", but ", why_no_gpu(index));
}

}  // namespace heedful::api
