#include "pair_gemm.cuh"

namespace calibration {

std::vector<Gemm> transposed_gemms() {
  using Fp8 = PairGemm<256, AnyFp8, AnyFp8, Major::kMN>;
  return {
      {"FP16", PairGemm<256, Float16, Float16, Major::kMN>::multiply<>},
      {"E4M3", Fp8::multiply<E4M3, E4M3>},
      {"E4M3_E5M2", Fp8::multiply<E4M3, E5M2>},
  };
}

}  // namespace calibration
