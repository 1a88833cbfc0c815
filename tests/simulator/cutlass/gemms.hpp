// NVIDIA's own SM100 GEMMs. They are right on hardware, so they test the simulator's reading of the ISA.
#pragma once

#include <vector>

#include "ptxsim/ptxsim.hpp"

namespace calibration {

inline constexpr int kSms = 4;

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

// Each kernel has a source file of its own, since two would take the compiler over 4 GB.
struct Listing {
  Listing(std::initializer_list<Gemm> gemms) { all().insert(all().end(), gemms); }

  static std::vector<Gemm>& all() {
    static std::vector<Gemm> gemms;
    return gemms;
  }
};

}  // namespace calibration
