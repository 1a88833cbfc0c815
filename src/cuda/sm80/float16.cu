#include "cuda/sm80/kernel.cuh"

namespace heedful::sm80 {

std::span<const Instance> float16_instances() { return instances<Generation::kAmpere, core::DType::kFloat16>(); }

}  // namespace heedful::sm80
