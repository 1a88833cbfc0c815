#include "elements.hpp"

#include <array>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace heedful::test {
namespace {

struct Format {
  int exponent_bits;
  int fraction_bits;
  uint32_t largest;  // the code of the largest finite number

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint32_t sign() const { return 1U << (exponent_bits + fraction_bits); }
};

Format format_of(heedful_dtype dtype) {
  switch (dtype) {
    case HEEDFUL_FLOAT16: return {5, 10, 0x7BFF};
    case HEEDFUL_BFLOAT16: return {8, 7, 0x7F7F};
    case HEEDFUL_FLOAT8_E4M3: return {4, 3, 0x7E};
    case HEEDFUL_FLOAT8_E5M2: return {5, 2, 0x7B};
    default: return {8, 23, 0x7F7FFFFF};
  }
}

uint32_t float_code(heedful_dtype dtype, double value) {
  const Format format = format_of(dtype);
  if (std::isnan(value)) return format.sign() - 1;
  const double size = std::fmin(std::abs(value), 0x1p200);
  const int exponent = std::ilogb(std::fmax(size, std::ldexp(1.0, 1 - format.bias())));
  const double code = std::nearbyint(std::ldexp(size, format.fraction_bits - exponent)) +
                      std::ldexp(exponent + format.bias() - 1, format.fraction_bits);
  const uint32_t limit = format.largest + (element_bytes(dtype) == 1 ? 0 : 1);
  return static_cast<uint32_t>(std::fmin(code, limit)) | (std::signbit(value) ? format.sign() : 0);
}

bool is_integer(heedful_dtype dtype) {
  return dtype == HEEDFUL_INT32 || dtype == HEEDFUL_BOOL || dtype == HEEDFUL_UINT8;
}

}  // namespace

int64_t element_bytes(heedful_dtype dtype) {
  if (dtype == HEEDFUL_INT64) return 8;
  if (dtype == HEEDFUL_FLOAT32 || dtype == HEEDFUL_INT32) return 4;
  return dtype == HEEDFUL_FLOAT16 || dtype == HEEDFUL_BFLOAT16 ? 2 : 1;
}

double decode(heedful_dtype dtype, const std::byte* from) {
  if (dtype == HEEDFUL_INT64) {
    int64_t index = 0;
    std::memcpy(&index, from, sizeof index);
    return static_cast<double>(index);
  }
  uint32_t code = 0;
  std::memcpy(&code, from, element_bytes(dtype));
  if (is_integer(dtype)) return static_cast<int32_t>(code);
  const Format format = format_of(dtype);
  const double sign = code >= format.sign() ? -1 : 1;
  code %= format.sign();
  if (code > format.largest) return code == format.largest + 1 && dtype != HEEDFUL_FLOAT8_E4M3 ? sign * INFINITY : NAN;
  const uint32_t one = 1U << format.fraction_bits;
  const int exponent = code < one ? 1 : static_cast<int>(code / one);
  return sign * std::ldexp(code < one ? code : one + (code % one), exponent - format.bias() - format.fraction_bits);
}

void encode(heedful_dtype dtype, double value, std::byte* to) {
  if (dtype == HEEDFUL_INT64) {
    const auto index = static_cast<int64_t>(value);
    std::memcpy(to, &index, sizeof index);
    return;
  }
  const uint32_t code = is_integer(dtype) ? static_cast<int32_t>(value) : float_code(dtype, value);
  std::memcpy(to, &code, element_bytes(dtype));
}

double rounded(heedful_dtype dtype, double value) {
  std::array<std::byte, 8> stored{};
  encode(dtype, value, stored.data());
  return decode(dtype, stored.data());
}

std::byte* address(const heedful_tensor& tensor, Index index) {
  int axis = tensor.rank - static_cast<int>(index.size());
  int64_t offset = 0;
  for (const int64_t place : index) {
    if (axis >= 0 && tensor.shape[axis] != 1) {
      if (place < 0 || place >= tensor.shape[axis]) throw std::out_of_range("it accepted an index out of range");
      offset += place * tensor.strides[axis];
    }
    ++axis;
  }
  return static_cast<std::byte*>(tensor.data) + (offset * element_bytes(tensor.dtype));
}

}  // namespace heedful::test
