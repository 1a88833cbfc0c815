// The combine kernel's instances for FP32 partials.
#include "cuda/common/combine_kernel.cuh"

namespace heedful::gpu {

template void combine_partials<false>(const DecodeCall&, PartialList*, int32_t, const core::Execution&);

}  // namespace heedful::gpu
