#include "cuda/sm90/slim_mla/kernel.cuh"

namespace heedful::sm90::slim_mla {

std::span<const Instance> bfloat16_instances() { return instances<core::DType::kBFloat16>(); }

}  // namespace heedful::sm90::slim_mla
