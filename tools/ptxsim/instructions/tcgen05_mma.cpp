// Blackwell's asynchronous matrix product, which one thread issues for its block or for a pair of blocks.
//
// A block has its rows of A and of the sums, and half of a pair's B. With 128 rows, each lane of tensor memory holds
// one. With 64, lanes 0-63 hold the sums of the first half of N, and lanes 64-127 those of the second.
#include <algorithm>
#include <cstring>

#include "ptxsim/instructions/families.hpp"
#include "ptxsim/instructions/matrix.hpp"
#include "ptxsim/instructions/spaces.hpp"
#include "ptxsim/machine/mbarrier.hpp"

namespace ptxsim {
namespace {

constexpr int kRows = TensorMemory::kRows;

// The instruction descriptor.
struct Shape {
  Shape(uint32_t bits, bool is_fp8, int blocks, bool has_a_in_tensor_memory) {
    const auto field = [&](int first, int width) { return static_cast<int>(bits >> first) & ((1 << width) - 1); };
    const auto element = [&](int first) {
      if (is_fp8) return field(first, 1) == 0 ? Element::kE4M3 : Element::kE5M2;
      return field(first, 1) == 0 ? Element::kFloat16 : Element::kBFloat16;
    };
    a = element(7);
    b = element(10);
    transposes_a = field(15, 1) != 0;
    transposes_b = field(16, 1) != 0;
    block_rows = field(24, 5) * 16 / blocks;
    columns = field(17, 6) * 8;

    constexpr uint32_t kFields = 0x1F7F8480;
    constexpr uint32_t kFloat32Sums = 0x10;
    if ((bits & ~kFields) != kFloat32Sums || (block_rows != kRows && block_rows * blocks != kRows))
      fail("not simulated: the instruction descriptor ", Hex{bits}, ", with M = ", block_rows * blocks);
    const int step = blocks == 2 && has_a_in_tensor_memory ? 32 : 16;
    if (columns == 0 || columns > 256 || columns % step != 0 || (!is_fp8 && a != b) ||
        (has_a_in_tensor_memory && transposes_a)) {
      fail("bad operand: the instruction descriptor ", Hex{bits}, ", with N = ", columns);
    }
  }

  Element a;
  Element b;
  bool transposes_a;
  bool transposes_b;
  int block_rows;
  int columns;
};

SharedMatrix::Layout layout_of(uint64_t descriptor, Element element, bool is_transposed) {
  constexpr int kFirstModeBit = 46;
  constexpr uint64_t kVersion = 1;
  constexpr uint64_t kSwizzle128 = (2U << 15U) | kVersion;
  constexpr uint64_t kSwizzle64 = (4U << 15U) | kVersion;
  const uint64_t mode = descriptor >> kFirstModeBit;
  if (mode != kSwizzle128 && mode != kSwizzle64)
    fail("not simulated: the descriptor ", Hex{descriptor}, "; expected version 1, and the 128- or 64-byte swizzle");
  return {descriptor, mode == kSwizzle128 ? 128U : 64U, element, is_transposed};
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
    widen(element, words.data(), kRows * depth_, values_.data());
  }

  MatrixView view() const { return {values_.data(), depth_, 1}; }

 private:
  std::array<float, size_t{kRows} * kStepBytes> values_;
  int depth_;
};

struct Product {
  explicit Product(Decoder& decoder)
      : blocks(decoder.take_number("cta_group::")),
        is_fp8(decoder.take("kind::f8f6f4")),
        sums(decoder.address()),
        has_a_in_tensor_memory(decoder.has_address()),
        a(has_a_in_tensor_memory ? decoder.address() : Address{decoder.operand(), 0, {}}),
        b(decoder.operand()),
        descriptor(decoder.operand()),
        disabled_lanes(decoder.has_list(4) ? decoder.operands() : std::vector<Operand>{}),
        accumulates(decoder.operand()) {
    if (!is_fp8) decoder.need({"kind::f16"});
  }

  void operator()(Warp& warp) const {
    if (warp.block.rank % blocks != 0) fail("bad operand: the first block of a pair issues its products");
    each_lane(warp.active(), [&](int lane) { issue(warp, lane); });
  }

  void issue(Warp& warp, int lane) const {
    for (const Operand mask : disabled_lanes) {
      if (warp.read<uint32_t>(mask)[lane] != 0) fail("not simulated: disabled output lanes");
    }
    const Shape shape(warp.read<uint32_t>(descriptor)[lane], is_fp8, blocks, has_a_in_tensor_memory);
    const auto block = [&](int index) -> Block& { return warp.cluster().block(warp.block.rank + index); };
    Work& work = warp.products.issue();

    const int share = shape.columns / blocks;
    std::array<std::optional<SharedMatrix>, 2> shares;
    std::array<MatrixView, 2> right{};
    for (int index = 0; index < blocks; ++index) {
      const auto layout = layout_of(warp.read<uint64_t>(b)[lane], shape.b, shape.transposes_b);
      right[index] = shares[index].emplace(work, block(index).shared, layout, 0, share).view();
    }

    const int width = shape.columns * shape.block_rows / kRows;
    const uint64_t left_operand = warp.read(a)[lane];
    for (int index = 0; index < blocks; ++index) {
      TensorMemory& tensor = block(index).tensor;
      const uint32_t column = column_of(warp.read(sums)[lane]);
      auto* const own = reinterpret_cast<float*>(tensor.hold(work, column, width, Access::kWrite, &warp.products));
      if (warp.read<uint32_t>(accumulates)[lane] == 0) std::fill_n(own, width * kRows, 0.0F);
      const auto multiply = [&](MatrixView left, int left_rows) {
        for (int row = 0; row < kRows; row += kBandRows) {
          for (int first = 0; first < width; first += share) {
            multiply_band(own + (ptrdiff_t{first} * kRows) + row, kRows, left.from_row(row % left_rows),
                          right[(first / share) + (row / shape.block_rows)], share, depth_of(shape.a));
          }
        }
      };
      if (has_a_in_tensor_memory) {
        multiply(TensorMatrix(work, tensor, column_of(left_operand), shape.a, warp.products).view(), kRows);
      } else {
        const auto layout = layout_of(left_operand, shape.a, shape.transposes_a);
        multiply(SharedMatrix(work, block(index).shared, layout, 0, shape.block_rows).view(), shape.block_rows);
      }
    }
  }

  int blocks;
  bool is_fp8;
  Address sums;
  bool has_a_in_tensor_memory;
  Address a;
  Operand b;
  Operand descriptor;
  std::vector<Operand> disabled_lanes;
  Operand accumulates;
};

// Arrives once all earlier products have completed.
Action commit(Decoder& decoder) {
  decoder.take_number("cta_group::");
  decoder.need({"mbarrier::arrive::one"});
  const Reach reach = take_shared_space(decoder);
  const bool is_multicast = decoder.take("multicast::cluster");
  const Address address = decoder.address();
  const Operand ranks = is_multicast ? decoder.operand() : Operand{};
  return [=](Warp& warp) {
    each_lane(warp.active(), [&](int lane) {
      const Mbarrier barrier(warp, warp.read(address)[lane], reach);
      each_lane(is_multicast ? warp.read<uint16_t>(ranks)[lane] : 1U << barrier.rank(), [&](int rank) {
        warp.products.issue().on_completion = [own = barrier.in_block(rank)] { own.arrive(1); };
      });
    });
  };
}

}  // namespace

Forms tcgen05_mma_forms() {
  return {
      {"tcgen05.mma", [](Decoder& decoder) -> Action { return Product(decoder); }},
      {"tcgen05.commit", commit, "b64"},
  };
}

}  // namespace ptxsim
