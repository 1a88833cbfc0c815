// What the three generations of tensor cores share: operands as floats, and their product.
#pragma once

#include <span>

#include "ptxsim/machine/warp.hpp"

namespace ptxsim {

enum class Element : uint8_t { kFloat16, kBFloat16, kE4M3, kE5M2 };

inline constexpr int kStepBytes = 32;  // of K, in one instruction
constexpr int bytes_of(Element element) { return element == Element::kE4M3 || element == Element::kE5M2 ? 1 : 2; }
constexpr int depth_of(Element element) { return kStepBytes / bytes_of(element); }

Element take_element(Decoder& decoder);
void to_float(Element element, const void* from, int count, float* to);

// An operand's rows are M or N.
struct MatrixView {
  const float* values;
  int row_stride;
  int depth_stride;

  float at(int row, int k) const { return values[(row * row_stride) + (k * depth_stride)]; }
  MatrixView from_row(int row) const { return {values + (ptrdiff_t{row} * row_stride), row_stride, depth_stride}; }
};

// Products are worked out in bands of 16 rows, which are a warp's slice of a wgmma.
inline constexpr int kBandRows = 16;

// acc[n * column_stride + row] += a[row] . b[n], for a band of `a` and a multiple of four columns.
void multiply_band(float* acc, int column_stride, MatrixView a, MatrixView b, int columns, int depth);

// An operand that one of Hopper's descriptors names.
class SharedMatrix {
 public:
  struct Layout {
    uint64_t descriptor;
    Element element;
    bool is_transposed;  // M or N is contiguous, not K
  };

  SharedMatrix(Work& work, ChipMemory& memory, Layout layout, int first_row, int rows);

  MatrixView view() const { return {values_.data(), row_stride_, depth_stride_}; }

 private:
  static constexpr int kMaxRows = 256;

  std::array<float, size_t{kMaxRows} * kStepBytes> values_;
  int row_stride_;
  int depth_stride_;
};

// The layouts of mma.sync's and wgmma's operands over a warp's registers.
namespace fragment {

// A register holds 16-bit pairs of 8 rows by 8 of K. Those of A go down, then along K; those of B only along K.
class Matrix {
 public:
  Matrix(const Warp& warp, std::span<const Operand> registers, Element element, int rows);

  MatrixView view() const { return {values_.data(), kDepth, 1}; }

 private:
  static constexpr int kDepth = 16;

  std::array<float, size_t{kBandRows} * kDepth> values_;
};

// Where a lane's accumulator value `index` is, among columns of kBandRows.
constexpr int place_of_acc(int index, int lane) {
  const int column = (index / 4 * 8) + (lane % 4 * 2) + (index % 2);
  return (column * kBandRows) + (index / 2 % 2 * 8) + (lane / 4);
}

}  // namespace fragment
}  // namespace ptxsim
