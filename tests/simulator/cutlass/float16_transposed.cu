// As the sm100 kernel's PV.
#include "pair_gemm.cuh"

namespace calibration {
namespace {

using Kernel = PairGemm<256, Float16, Float16, Major::kMN>;
const Listing kListing{
    {"FP16_TransposedB", Kernel::multiply<>},
};

}  // namespace
}  // namespace calibration
