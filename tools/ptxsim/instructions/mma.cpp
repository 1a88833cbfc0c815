// A warp's synchronous matrix instructions.
#include <cstring>

#include "ptxsim/formats.hpp"
#include "ptxsim/instructions/families.hpp"
#include "ptxsim/instructions/matrix.hpp"
#include "ptxsim/instructions/spaces.hpp"

namespace ptxsim {
namespace {

constexpr int kSide = 8;

// Lanes 8i to 8i + 7 give the addresses of the rows of matrix i, which fill one register.
template <Access kAccess>
Action move_matrices(Decoder& decoder) {
  decoder.need({"m8n8"});
  const int count = decoder.take_number("x");
  const bool transposes = kAccess == Access::kRead && decoder.take("trans");
  const Space space = take_space(decoder);
  std::vector<Operand> matrices;
  if (kAccess == Access::kRead) matrices = decoder.operands(count);
  const Address address = decoder.address();
  if (kAccess == Access::kWrite) matrices = decoder.operands(count);
  return [=](Warp& warp) {
    if (!warp.converge_aligned()) return;
    using Square = std::array<std::array<uint16_t, kSide>, kSide>;
    const Lanes<uint64_t> addresses = warp.read(address);
    for (int index = 0; index < count; ++index) {
      const auto row_at = [&](int row) {
        return locate(warp, space, addresses[(index * kSide) + row], kChunkBytes, kAccess);
      };
      Square square;
      if constexpr (kAccess == Access::kWrite) {
        square = std::bit_cast<Square>(warp.read<uint32_t>(matrices[index]));
        for (int row = 0; row < kSide; ++row) std::memcpy(row_at(row), &square[row], kChunkBytes);
      } else {
        for (int row = 0; row < kSide; ++row) std::memcpy(&square[row], row_at(row), kChunkBytes);
        for (int row = 0; transposes && row < kSide; ++row) {
          for (int column = 0; column < row; ++column) std::swap(square[row][column], square[column][row]);
        }
        warp.write(matrices[index], std::bit_cast<Words>(square));
      }
    }
  };
}

Action multiply(Decoder& decoder) {
  constexpr int kAccValues = 4;
  const int depth = decoder.take_number("m16n8k");
  decoder.need({"row", "col"});
  const std::string_view acc_type = decoder.take_next();
  const Element element = take_element(decoder);
  if (depth == 0 || bytes_of(element) != 2 || take_element(decoder) != element) decoder.refuse();
  decoder.need({acc_type});
  const bool is_fp16_acc = acc_type == "f16";
  const std::vector<Operand> results = decoder.operands(is_fp16_acc ? kAccValues / 2 : kAccValues);
  const std::vector<Operand> a = decoder.operands(2 * depth / kSide);
  const std::vector<Operand> b = decoder.operands(depth / kSide);
  const std::vector<Operand> addends = decoder.operands(results.size());
  return [=](Warp& warp) {
    if (!warp.converge_aligned()) return;
    std::array<float, size_t{kBandRows} * kSide> acc;
    const auto sum = [&](int index, int lane) -> float& { return acc[fragment::place_of_acc(index, lane)]; };
    for (int index = 0; index < kAccValues; ++index) {
      const Words words = warp.read<uint32_t>(addends[is_fp16_acc ? index / 2 : index]);
      for (int lane = 0; lane < kLanes; ++lane)
        sum(index, lane) = is_fp16_acc ? unpack<Float16>(words[lane], index % 2) : std::bit_cast<float>(words[lane]);
    }
    multiply_band(acc.data(), kBandRows, fragment::Matrix(warp, a, element, kBandRows).view(),
                  fragment::Matrix(warp, b, element, kSide).view(), kSide, depth);
    for (int index = 0; index < static_cast<int>(results.size()); ++index) {
      warp.write(results[index], lanes_of([&](int lane) {
                   return is_fp16_acc ? pack<Float16>(sum(2 * index, lane), sum((2 * index) + 1, lane))
                                      : std::bit_cast<uint32_t>(sum(index, lane));
                 }));
    }
  };
}

}  // namespace

Forms mma_forms() {
  return {
      {"ldmatrix.sync.aligned", move_matrices<Access::kRead>, "b16"},
      {"stmatrix.sync.aligned", move_matrices<Access::kWrite>, "b16"},
      {"mma.sync.aligned", multiply},
  };
}

}  // namespace ptxsim
