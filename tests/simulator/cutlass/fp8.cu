// As the sm100 kernel's QK in FP8.
#include "pair_gemm.cuh"

namespace calibration {
namespace {

using Kernel = PairGemm<128, AnyFp8, AnyFp8, Major::kK>;
const Listing kListing{
    {"E4M3", Kernel::multiply<E4M3, E4M3>},
    {"E5M2", Kernel::multiply<E5M2, E5M2>},
};

}  // namespace
}  // namespace calibration
