#include "gemm.cuh"

namespace calibration {

// An operand whose contiguous axis is 64 bytes long in a block gets the 64-byte swizzle.
std::vector<Gemm> gemms_from_shared_memory() {
  using enum Major;
  return {
      {"Pair128_BF16", CutlassGemm<2, 128, 128, 64, BFloat16, kK, BFloat16, kK, 2>::multiply},
      {"Pair128_FP16_TransposedB", CutlassGemm<2, 128, 256, 32, Float16, kK, Float16, kMN>::multiply},
      {"Pair128_E4M3_TransposedB", CutlassGemm<2, 128, 256, 64, E4M3, kK, E4M3, kMN>::multiply},
      {"Pair256_FP8_Transposed", CutlassGemm<2, 256, 128, 128, E5M2, kMN, E4M3, kMN>::multiply},
      {"Single128_E4M3", CutlassGemm<1, 128, 64, 128, E4M3, kK, E4M3, kK>::multiply},
  };
}

}  // namespace calibration
