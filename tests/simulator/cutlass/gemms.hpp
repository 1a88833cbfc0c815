// NVIDIA's own SM100 GEMMs. They are right on hardware, so they test the simulator's reading of the ISA.
#pragma once

#include <vector>

#include "ptxsim/ptxsim.hpp"

namespace calibration {

inline constexpr int kMultiprocessors = 4;

// product[m][n] = a[m][k] . b[n][k], whichever way round a GEMM stores them.
struct Problem {
  int m;
  int n;
  int k;
  std::vector<float> a;
  std::vector<float> b;
  std::vector<float> product;
};

struct Gemm {
  const char* name;
  void (*multiply)(Problem&);
};

// A source file each, since a GEMM takes the compiler about 1 GB.
std::vector<Gemm> plain_gemms();       // the shape and layouts of the sm100 kernel's QK
std::vector<Gemm> transposed_gemms();  // those of its PV
std::vector<Gemm> widening_gemms();    // these store to tensor memory, as its rescaling does

}  // namespace calibration
