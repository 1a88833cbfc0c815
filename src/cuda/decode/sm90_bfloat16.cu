#include "cuda/decode/kernel.cuh"

namespace heedful::decode {

template std::span<const Instance> instances<90, DType::kBFloat16>();

}  // namespace heedful::decode
