#include "cuda/common/merge_parts.cuh"

namespace heedful::gpu {

template void merge_parts<false>(const DecodeCall&, PartList*, int32_t, const core::Execution&);

}  // namespace heedful::gpu
