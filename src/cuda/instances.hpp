// Instantiates a kernel for each of its configurations.
#pragma once

#include <array>
#include <utility>

#include "core/error.hpp"
#include "core/tensor.hpp"

namespace heedful::gpu {

// The results of `make` for each index. A sample build checks each body and tile in one type alone.
template <class Instance, core::DType kType, size_t kConfigs, class Make>
auto list_instances(Make make) {
  constexpr size_t kCount = HEEDFUL_KERNEL_SAMPLE && kType != core::DType::kBFloat16 ? 0 : kConfigs;
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array<Instance, kCount>{make(std::index_sequence<kIndex>{})...};
  }(std::make_index_sequence<kCount>{});
}

[[noreturn]] inline void refuse_in_sample_build(core::DType type) {
  core::fail(HEEDFUL_UNSUPPORTED, "got queries in ", core::name_of(type),
             ", but HEEDFUL_KERNEL_SAMPLE left this build with bfloat16 kernels alone");
}

}  // namespace heedful::gpu
