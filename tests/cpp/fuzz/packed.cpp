#include "packed.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace heedful::test {
namespace {

int64_t place_in_block(Operand operand, int64_t token, int64_t channel) {
  const int64_t fragment = (channel / 16 * 8) + (token % kBlockTokens / 16);
  const int64_t kept = (operand == kV ? channel : token) % 16;
  const int64_t summed = (operand == kV ? token : channel) % 16;
  const int64_t halves = operand == kQ ? (summed / 8 * 4) + (kept / 8 * 2) : (kept / 8 * 4) + (summed / 8 * 2);
  return (fragment * 256) + (kept % 8 * 32) + (summed % 8 / 2 * 8) + halves + (summed % 2);
}

}  // namespace

Row read_packed(const heedful_packed& packed, Operand operand, Token token, int64_t head, int64_t channels) {
  const int64_t block = token.index / kBlockTokens;
  const double factor = std::exp2(std::clamp(at(packed.exponents, {token.outer, head, block}), -126.0, 126.0));
  Row row(channels);
  for (int64_t channel = 0; channel < channels; ++channel) {
    row[channel] = at(packed.data, {token.outer, head, block, place_in_block(operand, token.index, channel)}) * factor;
  }
  return row;
}

void write_block(const heedful_packed& packed, Operand operand, Token first, int64_t head,
                 const std::vector<Row>& rows) {
  const int64_t block = first.index / kBlockTokens;
  int exponent = -126;
  for (const Row& row : rows) {
    for (const double value : row) exponent = value == 0 ? exponent : std::max(exponent, std::ilogb(value) - 1);
  }
  encode(HEEDFUL_INT32, exponent, address(packed.exponents, {first.outer, head, block}));
  std::byte* data = address(packed.data, {first.outer, head, block, 0});
  std::memset(data, 0, axis_size(packed.data, -1) * 2);
  for (int64_t token = 0; token < std::ssize(rows); ++token) {
    for (int64_t channel = 0; channel < std::ssize(rows[token]); ++channel) {
      encode(HEEDFUL_FLOAT16, std::ldexp(rows[token][channel], -exponent),
             data + (place_in_block(operand, token, channel) * 2));
    }
  }
}

std::vector<float> unpack(const heedful_packed& packed, Operand operand, heedful_tensor& to) {
  const int64_t batch = packed.data.shape[0];
  const int64_t heads = packed.data.shape[1];
  std::vector<float> values;
  for (int64_t row = 0; row < batch * packed.length * heads; ++row) {
    const Token token{row / heads / packed.length, row / heads % packed.length};
    for (const double value : read_packed(packed, operand, token, row % heads, packed.dim)) {
      values.push_back(static_cast<float>(value));
    }
  }
  to = {.data = values.data(),
        .device = {},
        .dtype = HEEDFUL_FLOAT32,
        .rank = 4,
        .shape = {batch, packed.length, heads, packed.dim},
        .strides = {packed.length * heads * packed.dim, heads * packed.dim, packed.dim, 1}};
  return values;
}

}  // namespace heedful::test
