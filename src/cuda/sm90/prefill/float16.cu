#include "cuda/sm90/prefill/kernel.cuh"

namespace heedful::sm90::prefill {

std::span<const Instance> float16_instances() { return instances<core::DType::kFloat16>(); }

}  // namespace heedful::sm90::prefill
