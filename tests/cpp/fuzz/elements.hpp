// The elements of a heedful_tensor as doubles, worked out with none of the library's code.
#pragma once

#include <heedful/heedful.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>

namespace heedful::test {

// Aligned at the last axis. Axes that the tensor lacks, or has of size 1, broadcast.
using Index = std::initializer_list<int64_t>;

inline bool given(const heedful_tensor& tensor) { return tensor.dtype != 0; }

// Counting from the end, where -1 is the last.
inline int64_t axis_size(const heedful_tensor& tensor, int axis) {
  return tensor.rank + axis < 0 ? 1 : tensor.shape[tensor.rank + axis];
}

int64_t element_bytes(heedful_dtype dtype);
double decode(heedful_dtype dtype, const std::byte* from);
// Rounds to nearest even. FP8 saturates.
void encode(heedful_dtype dtype, double value, std::byte* to);
double rounded(heedful_dtype dtype, double value);

// Throws if the index is out of range.
std::byte* address(const heedful_tensor& tensor, Index index);

inline double at(const heedful_tensor& tensor, Index index) { return decode(tensor.dtype, address(tensor, index)); }

// The layout of docs/packing.md.
enum Operand : uint8_t { kQ, kK, kV };
inline constexpr int64_t kBlockTokens = 128;
int64_t place_in_block(Operand operand, int64_t token, int64_t channel);

}  // namespace heedful::test
