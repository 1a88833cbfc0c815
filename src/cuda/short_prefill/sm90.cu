#include "cuda/short_prefill/kernel.cuh"

namespace heedful::short_prefill {

template std::span<const Instance> instances<90, DType::kBFloat16>();
template std::span<const Instance> instances<90, DType::kFloat16>();

}  // namespace heedful::short_prefill
