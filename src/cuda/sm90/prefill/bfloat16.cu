#include "cuda/sm90/prefill/kernel.cuh"

namespace heedful::sm90::prefill {

std::span<const Instance> bfloat16_instances() { return instances<core::DType::kBFloat16>(); }

}  // namespace heedful::sm90::prefill
