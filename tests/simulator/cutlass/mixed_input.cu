// This one stores to tensor memory, as the sm100 kernel's rescaling does.
#include "pair_gemm.cuh"

namespace calibration {
namespace {

using Kernel = PairGemm<128, E4M3, Float16, Major::kK>;
const Listing kListing{
    {"FP16_ConvertedA", Kernel::multiply<>},
};

}  // namespace
}  // namespace calibration
