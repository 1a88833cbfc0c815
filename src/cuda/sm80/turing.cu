#include "cuda/sm80/kernel.cuh"

namespace heedful::sm80 {

std::span<const Instance> turing_instances() { return instances<Generation::kTuring, core::DType::kFloat16>(); }

}  // namespace heedful::sm80
