#include "cuda/sm80/kernel.cuh"

namespace heedful::sm80 {

std::span<const Instance> bfloat16_instances() { return instances<Generation::kAmpere, core::DType::kBFloat16>(); }

}  // namespace heedful::sm80
