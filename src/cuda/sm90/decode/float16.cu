#include "cuda/sm90/decode/kernel.cuh"

namespace heedful::sm90::decode {

std::span<const Instance> float16_instances() { return instances<core::DType::kFloat16>(); }

}  // namespace heedful::sm90::decode
