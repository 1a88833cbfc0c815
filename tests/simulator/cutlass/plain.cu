#include "pair_gemm.cuh"

namespace calibration {

std::vector<Gemm> plain_gemms() {
  using Fp8 = PairGemm<128, AnyFp8, AnyFp8, Major::kK>;
  return {
      {"BF16", PairGemm<128, BFloat16, BFloat16, Major::kK>::multiply<>},
      {"E4M3", Fp8::multiply<E4M3, E4M3>},
      {"E5M2", Fp8::multiply<E5M2, E5M2>},
  };
}

}  // namespace calibration
