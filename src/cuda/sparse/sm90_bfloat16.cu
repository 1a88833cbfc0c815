#include "cuda/sparse/kernel.cuh"

namespace heedful::sparse {

template std::span<const Instance> instances<90, core::DType::kBFloat16>();

}  // namespace heedful::sparse
