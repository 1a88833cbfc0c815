#include "cuda/sm100/kernel.cuh"

namespace heedful::sm100 {

std::span<const Instance> bfloat16_instances() { return instances<core::DType::kBFloat16>(); }

}  // namespace heedful::sm100
