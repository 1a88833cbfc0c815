#include "cuda/sm90/mla/kernel.cuh"

namespace heedful::sm90::mla {

std::span<const Instance> float16_instances() { return instances<core::DType::kFloat16>(); }

}  // namespace heedful::sm90::mla
