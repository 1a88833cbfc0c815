#include "cuda/sm90/slim_mla/kernel.cuh"

namespace heedful::sm90::slim_mla {

std::span<const Instance> float16_instances() { return instances<core::DType::kFloat16>(); }

}  // namespace heedful::sm90::slim_mla
