// NVIDIA's own SM100 GEMMs. They are right on hardware, so a simulator in which they are right reads the ISA as it does.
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

std::vector<Gemm> gemms_from_shared_memory();
std::vector<Gemm> gemms_from_tensor_memory();

}  // namespace calibration
