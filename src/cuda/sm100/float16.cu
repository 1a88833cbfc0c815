#include "cuda/sm100/kernel.cuh"

namespace heedful::sm100 {

std::span<const Instance> float16_instances() { return instances<core::DType::kFloat16>(); }

}  // namespace heedful::sm100
