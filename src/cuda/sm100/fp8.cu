#include "cuda/sm100/kernel.cuh"

namespace heedful::sm100 {

std::span<const Instance> fp8_instances() { return instances<core::DType::kE4M3>(); }

}  // namespace heedful::sm100
