// `Packed` tensors: Q, K and V stored in mma fragment order. docs/packing.md defines the layout for users.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/fault.hpp"
#include "core/problem.hpp"

namespace heedful::core {

inline constexpr int32_t kBlockTokens = 128;  // the tokens of a block share an exponent
inline constexpr int32_t kFragmentSide = 16;
inline constexpr int32_t kBlockFragments = kBlockTokens / kFragmentSide;  // per 16 channels of a block
inline constexpr int32_t kMaxPackedDim = 128;

HEEDFUL_RULE constexpr int32_t packed_width(int32_t dim) { return dim <= 64 ? 64 : kMaxPackedDim; }

enum class Operand : uint8_t { kQueries, kKeys, kValues };

// An element's place in its block. A fragment is four words for each of 32 lanes: one mma operand A for Q, and two
// operands B for K and V.
HEEDFUL_RULE constexpr int32_t packed_index(Operand operand, int32_t token, int32_t channel) {
  const int32_t fragment = (channel / kFragmentSide * kBlockFragments) + (token / kFragmentSide);
  const int32_t kept = (operand == Operand::kValues ? channel : token) % kFragmentSide;
  const int32_t summed = (operand == Operand::kValues ? token : channel) % kFragmentSide;
  const int32_t lane = (kept % 8 * 4) + (summed % 8 / 2);
  const int32_t word = operand == Operand::kQueries ? (summed / 8 * 2) + (kept / 8) : (kept / 8 * 2) + (summed / 8);
  return (((((fragment * 32) + lane) * 4) + word) * 2) + (summed % 2);
}

// Exponents are clamped to plus or minus this, so that 2^exponent and its inverse are normal floats.
inline constexpr int32_t kMaxExponent = 126;

HEEDFUL_RULE float power_of_two(int32_t exponent) {
  return __builtin_bit_cast(float, (clamp(exponent, -kMaxExponent, kMaxExponent) + 127) << 23);
}

// A value's magnitude, as it counts towards its block's exponent. NaN and infinities count as 0 and are stored as they
// are, so that they cost the other values no precision.
HEEDFUL_RULE float finite_size(float value) { return fabsf(value) <= kLargestFloat ? fabsf(value) : 0.0F; }

// No stored magnitude exceeds this, so FP16 holds a sum of 128 QK products, or of 128 values times P of up to 2^6.
inline constexpr float kMaxPackedSize = 4.0F;

// The exponent that brings a block's largest magnitude to between kMaxPackedSize / 2 and kMaxPackedSize.
HEEDFUL_RULE int32_t range_exponent(float largest) {
  return max((__builtin_bit_cast(int32_t, largest) >> 23) - 128, -kMaxExponent);
}

// [outer, head, block] of blocks and of their exponents, both contiguous. Real value = stored value x 2^exponent.
struct PackedTensor {
  uint16_t* data = nullptr;  // FP16
  int32_t* exponents = nullptr;
  int32_t heads = 0;
  int32_t blocks = 0;
  int32_t width = 0;  // channels; those past the dim are zero

  HEEDFUL_RULE int64_t index(int64_t outer, int32_t head, int32_t block) const {
    return (((outer * heads) + head) * blocks) + block;
  }
  HEEDFUL_RULE uint16_t* block(int64_t index) const { return data + (index * kBlockTokens * width); }
};

// In a call with packed operands, the Problem's own q, k and v hold only shapes.
struct PackedOperands {
  PackedTensor q;
  PackedTensor k;
  PackedTensor v;
};

// One tensor of pack_q or pack_kv. Its tokens are written from `offset` on. Earlier tokens are kept, and the last block
// is padded with zeros.
struct PackProblem {
  Operand operand = Operand::kQueries;
  int32_t dim = 0;
  int32_t offset = 0;
  HeadTensor source;
  Vector<int32_t> seqlens;  // the source's later tokens are not read, and count as zero
  Rotary rotary;            // positions are `positions_q`, else the packed token's index
  PackedTensor packed;

  HEEDFUL_RULE int32_t first_block() const { return offset / kBlockTokens; }
  HEEDFUL_RULE int32_t end_block() const { return ceil_div(offset + source.tokens, kBlockTokens); }
  HEEDFUL_RULE int32_t length(int32_t outer) const { return seqlens ? seqlens[outer] : source.tokens; }
  HEEDFUL_RULE int32_t position(int32_t outer, int32_t token) const {
    return rotary.positions_q ? rotary.positions_q.at(outer, token) : offset + token;
  }

  HEEDFUL_RULE Fault check_length(int32_t outer) const {
    const int32_t value = length(outer);
    const FaultKind kind = operand == Operand::kQueries ? FaultKind::kSeqlensQ : FaultKind::kSeqlensK;
    return value < 0 || value > source.tokens ? Fault{kind, outer, value, source.tokens} : Fault{};
  }
};

}  // namespace heedful::core
