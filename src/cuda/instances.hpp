// Instantiates a kernel for each of its configurations.
#pragma once

#include <array>
#include <string>
#include <utility>

#include "core/error.hpp"
#include "cuda/runtime.hpp"

namespace heedful::gpu {

template <class Config>
struct Instance {
  Config config;
  std::string name;
  Kernel kernel;
};

// Returns the results of `make` for each configuration's index. To compile quickly, a HEEDFUL_KERNEL_SAMPLE build keeps
// only the `kSampled` type, which has every kernel body and tile shape.
template <class Instance, bool kSampled, size_t kConfigs, class Make>
auto list_instances(Make make) {
  constexpr size_t kCount = HEEDFUL_KERNEL_SAMPLE && !kSampled ? 0 : kConfigs;
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array<Instance, kCount>{make(std::index_sequence<kIndex>{})...};
  }(std::make_index_sequence<kCount>{});
}

[[noreturn]] inline void refuse_in_sample_build() {
  core::fail(HEEDFUL_UNSUPPORTED, "HEEDFUL_KERNEL_SAMPLE left this build without a kernel for these types");
}

}  // namespace heedful::gpu
