#include "gemm.cuh"

namespace calibration {

std::vector<Gemm> gemms_from_tensor_memory() {
  using enum Major;
  return {
      {"Pair128_FP16", CutlassGemm<2, 128, 128, 64, E4M3, kK, Float16, kK>::multiply},
      {"Pair256_BF16_TransposedB", CutlassGemm<2, 256, 64, 64, E4M3, kK, BFloat16, kMN>::multiply},
  };
}

}  // namespace calibration
