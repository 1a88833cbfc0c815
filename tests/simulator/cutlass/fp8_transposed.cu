// As the sm100 kernel's PV in FP8.
#include "pair_gemm.cuh"

namespace calibration {
namespace {

using Kernel = PairGemm<256, AnyFp8, AnyFp8, Major::kMN>;
const Listing kListing{
    {"E4M3_TransposedB", Kernel::multiply<E4M3, E4M3>},
    {"E4M3_E5M2_TransposedB", Kernel::multiply<E4M3, E5M2>},
};

}  // namespace
}  // namespace calibration
