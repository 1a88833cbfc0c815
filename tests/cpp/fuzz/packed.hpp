// The layout of docs/packing.md.
#pragma once

#include <cstdint>
#include <vector>

#include "elements.hpp"

namespace heedful::test {

enum Operand : uint8_t { kQ, kK, kV };
inline constexpr int64_t kBlockTokens = 128;

Row read_packed(const heedful_packed& packed, Operand operand, Token token, int64_t head, int64_t channels);
// What follows the rows is zero.
void write_block(const heedful_packed& packed, Operand operand, Token first, int64_t head,
                 const std::vector<Row>& rows);
// Points `to` at the real values, which this returns.
std::vector<float> unpack(const heedful_packed& packed, Operand operand, heedful_tensor& to);

}  // namespace heedful::test
