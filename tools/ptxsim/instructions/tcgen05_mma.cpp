// Blackwell's asynchronous matrix product of 128 rows, which one thread issues for a CTA pair.
//
// A CTA has 64 rows of A and of the accumulator, and half of B. Lanes 0-63 of its tensor memory accumulate the first
// half of N, and lanes 64-127 the second.
#include <algorithm>
#include <cstring>

#include "ptxsim/instructions/families.hpp"
#include "ptxsim/instructions/matrix.hpp"
#include "ptxsim/instructions/spaces.hpp"
#include "ptxsim/machine/mbarrier.hpp"

namespace ptxsim {
namespace {

constexpr int kRows = TensorMemory::kRows;
constexpr int kCtaRows = kRows / kPairCtas;

// The instruction descriptor.
struct Shape {
  Shape(uint32_t bits, bool is_fp8, bool has_a_in_tensor_memory) {
    const auto field = [&](int first, int width) { return static_cast<int>(bits >> first) & ((1 << width) - 1); };
    const auto element = [&](int first) {
      if (is_fp8) return field(first, 1) == 0 ? Element::kE4M3 : Element::kE5M2;
      return field(first, 1) == 0 ? Element::kFloat16 : Element::kBFloat16;
    };
    a = element(7);
    b = element(10);
    transposes_b = field(16, 1) != 0;
    columns = field(17, 6) * 8;

    constexpr uint32_t kFields = 0x007F0480;
    constexpr uint32_t kFloat32AccOf128Rows = 0x08000010;
    if ((bits & ~kFields) != kFloat32AccOf128Rows) fail("not simulated: the instruction descriptor ", Hex{bits});
    if (columns == 0 || columns > 256 || columns % (has_a_in_tensor_memory ? 32 : 16) != 0 || (!is_fp8 && a != b))
      fail("bad operand: the instruction descriptor ", Hex{bits}, ", with N = ", columns);
  }

  Element a;
  Element b;
  bool transposes_b;
  int columns;
};

SharedMatrix::Layout layout_of(uint64_t descriptor, Element element, bool is_transposed) {
  constexpr uint64_t kVersion = uint64_t{1} << 46U;  // all else is as on Hopper
  if ((descriptor & kVersion) == 0) fail("bad operand: the descriptor ", Hex{descriptor}, " is not of version 1");
  return {descriptor & ~kVersion, element, is_transposed};
}

uint32_t column_of(uint64_t address) {
  const TensorMemory::Address corner(address);
  if (corner.row != 0) fail("out of bounds: a product takes all lanes of tensor memory, and this names ", corner.row);
  return corner.column;
}

// A lane of tensor memory holds its row of A, packed along K.
class TensorMatrix {
 public:
  TensorMatrix(Work& work, TensorMemory& memory, uint32_t column, Element element, const WorkQueue& follows)
      : depth_(depth_of(element)) {
    constexpr size_t kColumns = kStepBytes / sizeof(uint32_t);
    const std::byte* const columns = memory.hold(work, column, kColumns, Access::kRead, &follows);
    std::array<uint32_t, kRows * kColumns> words;
    for (size_t index = 0; index < words.size(); ++index)
      std::memcpy(&words[(index % kRows * kColumns) + (index / kRows)], columns + (index * sizeof(uint32_t)),
                  sizeof(uint32_t));
    to_float(element, words.data(), kRows * depth_, values_.data());
  }

  MatrixView view() const { return {values_.data(), depth_, 1}; }

 private:
  std::array<float, size_t{kRows} * kStepBytes> values_;
  int depth_;
};

struct Product {
  explicit Product(Decoder& decoder)
      : is_fp8(decoder.take("kind::f8f6f4")),
        acc(decoder.address()),
        has_a_in_tensor_memory(decoder.has_address()),
        a(has_a_in_tensor_memory ? decoder.address() : Address{decoder.operand(), 0, {}}),
        b(decoder.operand()),
        descriptor(decoder.operand()),
        disabled_lanes(decoder.has_list(4) ? decoder.operands() : std::vector<Operand>{}),
        accumulates(decoder.operand()) {
    if (!is_fp8) decoder.need({"kind::f16"});
  }

  void operator()(Warp& warp) const {
    if (warp.cta.rank % kPairCtas != 0) fail("bad operand: the first CTA of a pair issues its products");
    each_lane(warp.active(), [&](int lane) { issue(warp, lane); });
  }

  void issue(Warp& warp, int lane) const {
    for (const Operand mask : disabled_lanes) {
      if (warp.read<uint32_t>(mask)[lane] != 0) fail("not simulated: disabled output lanes");
    }
    const Shape shape(warp.read<uint32_t>(descriptor)[lane], is_fp8, has_a_in_tensor_memory);
    const auto cta = [&](int index) -> Cta& { return warp.cluster().cta(warp.cta.rank + index); };
    Work& work = warp.products.issue();

    const int width = shape.columns / kPairCtas;
    const auto right_layout = layout_of(warp.read<uint64_t>(b)[lane], shape.b, shape.transposes_b);
    const std::array right{SharedMatrix(work, cta(0).shared, right_layout, 0, width),
                           SharedMatrix(work, cta(1).shared, right_layout, 0, width)};
    const uint64_t left_operand = warp.read(a)[lane];
    const uint32_t column = column_of(warp.read(acc)[lane]);
    for (int index = 0; index < kPairCtas; ++index) {
      TensorMemory& tensor = cta(index).tensor;
      auto* const own = reinterpret_cast<float*>(tensor.hold(work, column, width, Access::kWrite, &warp.products));
      if (warp.read<uint32_t>(accumulates)[lane] == 0) std::fill_n(own, width * kRows, 0.0F);
      const auto multiply = [&](MatrixView left, int left_rows) {
        for (int row = 0; row < kRows; row += kBandRows) {
          multiply_band(own + row, kRows, left.from_row(row % left_rows), right[row / kCtaRows].view(), width,
                        depth_of(shape.a));
        }
      };
      if (has_a_in_tensor_memory) {
        multiply(TensorMatrix(work, tensor, column_of(left_operand), shape.a, warp.products).view(), kRows);
      } else {
        const auto layout = layout_of(left_operand, shape.a, false);
        multiply(SharedMatrix(work, cta(index).shared, layout, 0, kCtaRows).view(), kCtaRows);
      }
    }
  }

  bool is_fp8;
  Address acc;
  bool has_a_in_tensor_memory;
  Address a;
  Operand b;
  Operand descriptor;
  std::vector<Operand> disabled_lanes;
  Operand accumulates;
};

// Arrives once all earlier products have completed.
Action commit(Decoder& decoder) {
  decoder.need({"mbarrier::arrive::one"});
  const Reach reach = take_shared_space(decoder);
  const bool is_multicast = decoder.take("multicast::cluster");
  const Address address = decoder.address();
  const Operand ranks = is_multicast ? decoder.operand() : Operand{};
  return [=](Warp& warp) {
    each_lane(warp.active(), [&](int lane) {
      const Mbarrier barrier(warp, warp.read(address)[lane], reach);
      each_lane(is_multicast ? warp.read<uint16_t>(ranks)[lane] : 1U << barrier.rank(), [&](int rank) {
        warp.products.issue().on_completion = [own = barrier.in_cta(rank)] { own.arrive(1); };
      });
    });
  };
}

}  // namespace

Forms tcgen05_mma_forms() {
  return {
      {"tcgen05.mma.cta_group::2", [](Decoder& decoder) -> Action { return Product(decoder); }},
      {"tcgen05.commit.cta_group::2", commit, "b64"},
  };
}

}  // namespace ptxsim
