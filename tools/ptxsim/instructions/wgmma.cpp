// Hopper's asynchronous matrix product. Each warp of the warpgroup works out its own 16 rows.
#include <algorithm>
#include <cmath>

#include "ptxsim/instructions/families.hpp"
#include "ptxsim/instructions/matrix.hpp"
#include "ptxsim/instructions/queues.hpp"
#include "ptxsim/machine/cta.hpp"

namespace ptxsim {
namespace {

constexpr int kMaxColumns = 256;
constexpr uint32_t kWarpgroupWarps = 4;

// Hopper sums FP8 products with 13 bits below the largest term's exponent, and cuts the result as short. A product's
// exponent is the sum of its factors', before it is normalised.
float add_e4m3_products(float sum, MatrixView a, MatrixView b) {
  constexpr int kFractionBits = 13;
  constexpr uint32_t kDroppedBits = (1U << (23 - kFractionBits)) - 1;
  constexpr float kMinNormal = 0x1p-6F;
  const auto power = [](float x) { return std::bit_cast<float>(std::bit_cast<uint32_t>(x) & 0x7F800000U); };
  const auto factor = [&](float x) { return x == 0 ? 0 : std::max(power(x), kMinNormal); };
  float largest = std::max(power(sum), kMinNormal * kMinNormal);
  for (int k = 0; k < kStepBytes; ++k) largest = std::max(largest, factor(a.at(0, k)) * factor(b.at(0, k)));
  const float unit = largest / (1 << kFractionBits);
  float units = std::trunc(sum / unit);
  for (int k = 0; k < kStepBytes; ++k) units += std::trunc(a.at(0, k) * b.at(0, k) / unit);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(units * unit) & ~kDroppedBits);
}

void multiply_e4m3_band(float* acc, MatrixView a, MatrixView b, int columns) {
  for (int column = 0; column < columns; ++column) {
    for (int row = 0; row < kBandRows; ++row, ++acc)
      *acc = add_e4m3_products(*acc, a.from_row(row), b.from_row(column));
  }
}

struct Product {
  explicit Product(Decoder& decoder) {
    const std::string_view shape = decoder.take_next();
    decoder.need({"f32"});
    element = take_element(decoder);
    acc = decoder.operands();
    a = decoder.operands();
    b = decoder.operand();
    accumulates = decoder.operand();
    const bool is_negated = decoder.constant() != 1 || decoder.constant() != 1;
    const bool transposes_a = decoder.operands_left() == 2 && decoder.constant() != 0;
    if (decoder.operands_left() == 1) transposes_b = decoder.constant() != 0;
    if (is_negated || transposes_a || take_element(decoder) != element || (a.size() > 1 && bytes_of(element) != 2) ||
        shape != concat("m64n", columns(), "k", depth_of(element))) {
      decoder.refuse();
    }
  }

  int columns() const { return 2 * static_cast<int>(acc.size()); }

  void operator()(Warp& warp) const {
    if (!warp.converge_aligned()) return;
    const int count = static_cast<int>(acc.size());
    std::array<float, size_t{kMaxColumns} * kBandRows> band;
    const bool keeps_acc = static_cast<uint32_t>(warp.read_uniform(accumulates)) != 0;
    for (int index = 0; index < count; ++index) {
      const Lanes<float> own = keeps_acc ? warp.registers.read_acc(acc[index]) : Lanes<float>{};
      for (int lane = 0; lane < kLanes; ++lane) band[fragment::place_of_acc(index, lane)] = own[lane];
    }

    Work& work = warp.products.issue();
    ChipMemory& shared = warp.cta.shared;
    const SharedMatrix right(work, shared, {warp.read_uniform(b), element, transposes_b}, 0, columns());
    const auto multiply = [&](const auto& left) {
      if (element == Element::kE4M3) return multiply_e4m3_band(band.data(), left.view(), right.view(), columns());
      multiply_band(band.data(), kBandRows, left.view(), right.view(), columns(), depth_of(element));
    };
    if (a.size() > 1) {
      multiply(fragment::Matrix(warp, a, element, kBandRows));
    } else {
      const int first_row = static_cast<int>(warp.index % kWarpgroupWarps) * kBandRows;
      multiply(SharedMatrix(work, shared, {warp.read_uniform(a[0]), element, false}, first_row, kBandRows));
    }

    for (int index = 0; index < count; ++index) {
      warp.write(acc[index], lanes_of([&](int lane) { return band[fragment::place_of_acc(index, lane)]; }));
      warp.registers.await_product(acc[index]);
    }
  }

  Element element;
  std::vector<Operand> acc;
  std::vector<Operand> a;  // a descriptor, or four registers
  Operand b;
  Operand accumulates;
  bool transposes_b = false;
};

}  // namespace

Forms wgmma_forms() {
  return {
      {"wgmma.mma_async.sync.aligned", [](Decoder& decoder) -> Action { return Product(decoder); }},
      {"wgmma.fence", [](Decoder& decoder) { return perhaps_aligned(decoder, [](Warp&) {}); }},
      {"wgmma.commit_group", commit_group<&Warp::products>},
      {"wgmma.wait_group", wait_for_groups<&Warp::products>},
  };
}

}  // namespace ptxsim
