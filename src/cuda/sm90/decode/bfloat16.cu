#include "cuda/sm90/decode/kernel.cuh"

namespace heedful::sm90::decode {

std::span<const Instance> bfloat16_instances() { return instances<core::DType::kBFloat16>(); }

}  // namespace heedful::sm90::decode
