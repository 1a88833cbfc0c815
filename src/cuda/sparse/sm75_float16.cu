#include "cuda/sparse/kernel.cuh"

namespace heedful::sparse {

template std::span<const Instance> instances<75, core::DType::kFloat16>();

}  // namespace heedful::sparse
