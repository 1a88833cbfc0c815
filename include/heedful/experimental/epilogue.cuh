// attention_packed with an epilogue of your own, compiled into the kernel. Link heedful::experimental, and see
// docs/packing.md. Nothing under heedful/experimental is stable.
#pragma once

#include <cuda_runtime.h>

#include <string>

#include "cuda/packed/kernel.cuh"
#include "heedful/experimental/launch.h"
#include "heedful/heedful.hpp"

namespace heedful::experimental {

using packed::OutputTile;
using packed::Place;
using packed::PlainStore;
using packed::ScaledFp8Store;

namespace detail {

inline void require_own_version() {
  const std::string own = std::to_string(HEEDFUL_VERSION_MAJOR) + "." + std::to_string(HEEDFUL_VERSION_MINOR) + "." +
                          std::to_string(HEEDFUL_VERSION_PATCH);
  if (own == version()) return;
  throw Error(HEEDFUL_UNSUPPORTED, "heedful/experimental: compiled from version " + own + ", but the library is " +
                                       std::string(version()) + "; compile it again");
}

template <int kWidth, bool kGeneral, class Epilogue>
void launch(const packed::Launch& launch, const Epilogue& epilogue, void* stream) {
  packed::kernel<packed::config_index(kWidth, kGeneral), Epilogue>
      <<<launch.ctas, packed::kThreads, 0, static_cast<cudaStream_t>(stream)>>>({launch.parameters, epilogue});
  if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
    throw Error(HEEDFUL_RUNTIME_ERROR, std::string("CUDA could not launch a kernel: ") + cudaGetErrorString(status));
  }
}

}  // namespace detail

// kWidth is that of the packed tensors. Their device must be the current one.
template <int kWidth, class Epilogue>
void attention_packed(const AttentionPacked& args, const Epilogue& epilogue, const Execution& execution = {}) {
  detail::require_own_version();
  packed::Launch launch;
  heedful::detail::call_attention_packed(heedful_experimental_prepare_launch, args, execution, &launch, sizeof(launch));
  const packed::Config config = packed::kConfigs.at(launch.config);
  if (config.width != kWidth) {
    throw Error(HEEDFUL_INVALID_ARGUMENT, "q: got a width of " + std::to_string(config.width) +
                                              ", but this kernel was compiled for " + std::to_string(kWidth));
  }
  if (launch.ctas == 0) return;
  config.general ? detail::launch<kWidth, true>(launch, epilogue, execution.stream)
                 : detail::launch<kWidth, false>(launch, epilogue, execution.stream);
}

}  // namespace heedful::experimental
