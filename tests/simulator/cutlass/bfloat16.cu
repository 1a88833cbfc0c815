// As the sm100 kernel's QK.
#include "pair_gemm.cuh"

namespace calibration {
namespace {

using Kernel = PairGemm<128, BFloat16, BFloat16, Major::kK>;
const Listing kListing{
    {"BF16", Kernel::multiply<>},
};

}  // namespace
}  // namespace calibration
