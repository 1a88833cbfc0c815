#include "pair_gemm.cuh"

namespace calibration {

std::vector<Gemm> widening_gemms() { return {{"E4M3_FP16", PairGemm<128, E4M3, Float16, Major::kK>::multiply<>}}; }

}  // namespace calibration
