#include "gemms.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace calibration {
namespace {

// Every format holds these, and FP32 holds their sums, so a product has only one right value.
std::vector<float> small_integers(int count, std::mt19937& random) {
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return static_cast<float>(random() % 17) - 8; });
  return values;
}

// Each axis ends inside a tile, and each CTA pair reuses its stages and takes several tiles.
Problem random_problem(uint32_t seed) {
  std::mt19937 random(seed);
  Problem problem{.m = 300, .n = 400, .k = 592, .a = {}, .b = {}, .product = {}};
  problem.a = small_integers(problem.m * problem.k, random);
  problem.b = small_integers(problem.n * problem.k, random);
  problem.product.assign(static_cast<size_t>(problem.m) * problem.n, NAN);
  return problem;
}

class CutlassGemm : public testing::TestWithParam<Gemm> {
 public:
  static void SetUpTestSuite() { ptxsim_add_device(100, kSms, size_t{228} * 1024); }
};

TEST_P(CutlassGemm, IsExact) {
  for (uint32_t seed = 0; seed < 4; ++seed) {
    Problem problem = random_problem(seed);
    ptxsim_seed(seed);
    GetParam().multiply(problem);
    for (ptrdiff_t row = 0; row < problem.m; ++row) {
      const float* const a = &problem.a[row * problem.k];
      for (ptrdiff_t column = 0; column < problem.n; ++column) {
        ASSERT_EQ(problem.product[(row * problem.n) + column],
                  std::inner_product(a, a + problem.k, &problem.b[column * problem.k], 0.0F))
            << "row " << row << ", column " << column << ", seed " << seed;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Simulated, CutlassGemm, testing::ValuesIn(Listing::all()),
                         [](const testing::TestParamInfo<Gemm>& gemm) { return gemm.param.name; });

}  // namespace
}  // namespace calibration
