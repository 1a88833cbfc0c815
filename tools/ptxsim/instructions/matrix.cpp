#include "ptxsim/instructions/matrix.hpp"

#include <cstring>

#include "ptxsim/formats.hpp"
#include "ptxsim/machine/cta.hpp"
#include "ptxsim/machine/tensor_map.hpp"

namespace ptxsim {
namespace {

template <class Format>
void to_float_as(const std::byte* __restrict from, int count, float* __restrict to) {
  for (int index = 0; index < count; ++index) {
    typename Format::Bits bits;
    std::memcpy(&bits, from + (index * sizeof(bits)), sizeof(bits));
    to[index] = Format::to_float(bits);
  }
}

}  // namespace

Element take_element(Decoder& decoder) {
  const std::string_view name = decoder.take_next();
  if (name == "f16") return Element::kFloat16;
  if (name == "bf16") return Element::kBFloat16;
  if (name == "e4m3") return Element::kE4M3;
  decoder.refuse();
}

void to_float(Element element, const void* from, int count, float* to) {
  constexpr std::array kByElement{to_float_as<Float16>, to_float_as<BFloat16>, to_float_as<E4M3>, to_float_as<E5M2>};
  kByElement[static_cast<size_t>(element)](static_cast<const std::byte*>(from), count, to);
}

void multiply_band(float* acc, int column_stride, MatrixView a, MatrixView b, int columns, int depth) {
  using Vector = float __attribute__((vector_size(32), aligned(4), may_alias));
  constexpr int kVectorRows = sizeof(Vector) / sizeof(float);
  constexpr int kAtOnce = 4;  // columns: with two vectors each, as many accumulators as hide an addition's latency
  Vector band[kStepBytes][2];
  for (int k = 0; k < depth; ++k) {
    for (int row = 0; row < kBandRows; ++row) band[k][row / kVectorRows][row % kVectorRows] = a.at(row, k);
  }
  for (int first = 0; first < columns; first += kAtOnce) {
    Vector products[kAtOnce][2]{};
    for (int k = 0; k < depth; ++k) {
      for (int column = 0; column < kAtOnce; ++column) {
        for (int half = 0; half < 2; ++half) products[column][half] += band[k][half] * b.at(first + column, k);
      }
    }
    for (int column = 0; column < kAtOnce; ++column) {
      auto* const own = reinterpret_cast<Vector*>(acc + (ptrdiff_t{first + column} * column_stride));
      for (int half = 0; half < 2; ++half) own[half] += products[column][half];
    }
  }
}

// The swizzle's atom is eight lines of its span. Along K, lines are rows; transposed, they are steps of K, and the
// leading offset leads on to the next span of rows.
SharedMatrix::SharedMatrix(Work& work, ChipMemory& memory, Layout layout, int first_row, int rows) {
  constexpr uint32_t kAtomLines = 8;
  constexpr uint32_t kSpan = 128;
  constexpr int kFirstModeBit = 46;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62U;
  if (layout.descriptor >> kFirstModeBit != kSwizzle128 >> kFirstModeBit)
    fail("not simulated: the descriptor ", Hex{layout.descriptor}, ", with a base offset or another swizzle");
  const auto field = [&](int bit) { return static_cast<uint32_t>((layout.descriptor >> bit) & 0x3FFF) * kChunkBytes; };
  const uint32_t start = field(0);
  const uint32_t leading = field(16);
  const uint32_t stride = field(32);
  const int size = bytes_of(layout.element);
  const int depth = depth_of(layout.element);
  const uint32_t first_line = layout.is_transposed ? 0 : first_row;
  const uint32_t lines = layout.is_transposed ? depth : rows;
  const uint32_t first_byte = layout.is_transposed ? first_row * size : 0;
  const uint32_t line_bytes = layout.is_transposed ? rows * size : kStepBytes;
  if (line_bytes % kChunkBytes != 0) fail("bad operand: a transposed matrix of ", rows, " rows in a CTA");

  std::array<std::byte, size_t{kMaxRows} * kStepBytes> gathered{};
  std::byte* next = gathered.data();
  for (uint32_t line = first_line; line < first_line + lines; ++line) {
    const uint32_t line_start = start + (line / kAtomLines * stride) + (line % kAtomLines * kSpan);
    for (uint32_t byte = first_byte; byte < first_byte + line_bytes; byte += kChunkBytes, next += kChunkBytes) {
      const uint32_t offset = line_start + (byte / kSpan * leading) + (byte % kSpan);
      std::memcpy(next, work.read_by_proxy(memory, swizzled(offset, kSpan), kChunkBytes), kChunkBytes);
    }
  }
  to_float(layout.element, gathered.data(), rows * depth, values_.data());
  row_stride_ = layout.is_transposed ? 1 : depth;
  depth_stride_ = layout.is_transposed ? rows : 1;
}

fragment::Matrix::Matrix(const Warp& warp, std::span<const Operand> registers, Element element, int rows) {
  constexpr size_t kSide = 8;
  constexpr size_t kRowWords = kSide / 2;
  const size_t down = rows / kSide;
  std::array<uint32_t, kBandRows * kDepth / 2> words{};
  for (size_t index = 0; index < registers.size(); ++index) {
    const Words own = warp.read<uint32_t>(registers[index]);
    for (size_t row = 0; row < kSide; ++row) {
      const size_t place = (((index % down * kSide) + row) * kDepth / 2) + (index / down * kRowWords);
      std::copy_n(&own[row * kRowWords], kRowWords, &words[place]);
    }
  }
  to_float(element, words.data(), rows * kDepth, values_.data());
}

}  // namespace ptxsim
