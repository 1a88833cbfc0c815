// The elements of a heedful_tensor as doubles, worked out with none of the library's code.
#pragma once

#include <heedful/heedful.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace heedful::test {

// Aligned at the last axis. Axes that the tensor lacks, or has of size 1, broadcast.
using Index = std::initializer_list<int64_t>;
using Row = std::vector<double>;

// A place on a tensor's first two axes.
struct Token {
  int64_t outer;
  int64_t index;
};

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

inline int64_t integer_or(const heedful_tensor& tensor, Index index, int64_t otherwise) {
  return given(tensor) ? static_cast<int64_t>(at(tensor, index)) : otherwise;
}

}  // namespace heedful::test
