// Validated views of the caller's memory. Strides count elements; a broadcast axis has stride 0.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "heedful/heedful.h"

namespace heedful::core {

inline constexpr int32_t kLargestDim = 512;
inline constexpr int kGpuRowAlignment = 16;  // bytes in a GPU's widest load

enum class DType : uint8_t {
  kAbsent = 0,
  kFloat32 = HEEDFUL_FLOAT32,
  kFloat16 = HEEDFUL_FLOAT16,
  kBFloat16 = HEEDFUL_BFLOAT16,
  kE4M3 = HEEDFUL_FLOAT8_E4M3,
  kE5M2 = HEEDFUL_FLOAT8_E5M2,
  kInt32 = HEEDFUL_INT32,
  kBool = HEEDFUL_BOOL,
  kInt64 = HEEDFUL_INT64,
  kUInt8 = HEEDFUL_UINT8,
  // A cache of records (records.hpp) has its format as its type, and its strides count bytes.
  kDeepSeekV32,
  kDeepSeekV4,
};

HEEDFUL_RULE constexpr bool is_fp8(DType type) { return type == DType::kE4M3 || type == DType::kE5M2; }
constexpr DType usual_output(DType queries) { return is_fp8(queries) ? DType::kBFloat16 : queries; }
HEEDFUL_RULE constexpr bool is_16_bit(DType type) { return type == DType::kFloat16 || type == DType::kBFloat16; }

// Kernels ask this at run time of heads and scores, so it spends no branch on int64.
HEEDFUL_RULE constexpr int element_bytes(DType type) {
  if (type == DType::kFloat32 || type == DType::kInt32) return 4;
  return is_16_bit(type) ? 2 : 1;
}

constexpr int any_element_bytes(DType type) { return type == DType::kInt64 ? 8 : element_bytes(type); }

constexpr const char* name_of(DType type) {
  switch (type) {
    case DType::kFloat32: return "float32";
    case DType::kFloat16: return "float16";
    case DType::kBFloat16: return "bfloat16";
    case DType::kE4M3: return "float8_e4m3fn";
    case DType::kE5M2: return "float8_e5m2";
    case DType::kInt32: return "int32";
    case DType::kBool: return "bool";
    case DType::kInt64: return "int64";
    case DType::kUInt8: return "uint8";
    case DType::kDeepSeekV32: return "deepseek_v3.2";
    case DType::kDeepSeekV4: return "deepseek_v4";
    case DType::kAbsent: break;
  }
  return "none";
}

// [outer, token, head, channel] with adjacent channels. `outer` is the batch entry, cache row or page; a varlen tensor
// has only one. An LSE is such a tensor with one channel.
struct HeadTensor {
  void* data = nullptr;
  int64_t outer_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int32_t outers = 0;
  int32_t tokens = 0;
  DType dtype = DType::kAbsent;

  HEEDFUL_RULE explicit operator bool() const { return dtype != DType::kAbsent; }

  HEEDFUL_RULE int64_t offset(int64_t outer, int64_t token, int64_t head) const {
    return (outer * outer_stride) + (token * token_stride) + (head * head_stride);
  }

  HEEDFUL_RULE void* row(int64_t outer, int64_t token, int64_t head) const {
    return static_cast<char*>(data) + (offset(outer, token, head) * element_bytes(dtype));
  }
};

// [batch, head, query, key]: a mask, tree mask or bias.
struct ScoreTensor {
  const void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;
  DType dtype = DType::kAbsent;

  HEEDFUL_RULE explicit operator bool() const { return dtype != DType::kAbsent; }

  // The address of key 0 in a query's row.
  HEEDFUL_RULE const void* row(int64_t batch, int64_t head, int64_t query) const {
    const int64_t offset = (batch * batch_stride) + (head * head_stride) + (query * query_stride);
    return static_cast<const char*>(data) + (offset * element_bytes(dtype));
  }
};

template <class T>
struct Vector {
  const T* data = nullptr;
  int64_t stride = 0;

  HEEDFUL_RULE explicit operator bool() const { return data != nullptr; }
  HEEDFUL_RULE T operator[](int64_t index) const { return data[index * stride]; }
  bool operator==(const Vector&) const = default;
};

template <class T>
struct Matrix {
  const T* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  HEEDFUL_RULE explicit operator bool() const { return data != nullptr; }
  HEEDFUL_RULE T at(int64_t row, int64_t column) const { return data[(row * row_stride) + (column * column_stride)]; }
  bool operator==(const Matrix&) const = default;
};

// Floats whose type is known only at run time.
struct FloatMatrix {
  const void* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  DType dtype = DType::kAbsent;

  HEEDFUL_RULE explicit operator bool() const { return dtype != DType::kAbsent; }
  HEEDFUL_RULE int64_t offset(int64_t row, int64_t column) const {
    return (row * row_stride) + (column * column_stride);
  }
};

// Indices of int32 or int64. One that int32 cannot hold saturates, and so stays out of range.
struct IndexMatrix {
  const void* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  bool is_int64 = false;

  HEEDFUL_RULE explicit operator bool() const { return data != nullptr; }
  HEEDFUL_RULE int32_t at(int64_t row, int64_t column) const {
    const int64_t offset = (row * row_stride) + (column * column_stride);
    if (!is_int64) return static_cast<const int32_t*>(data)[offset];
    const int64_t index = static_cast<const int64_t*>(data)[offset];
    return static_cast<int32_t>(max<int64_t>(min<int64_t>(index, INT32_MAX), INT32_MIN));
  }
};

// A scale: one number, or a table indexed by [sequence, KV head].
struct Factor {
  Matrix<float> table;
  float number = 1.0F;

  HEEDFUL_RULE float at(int32_t sequence, int32_t kv_head) const {
    return table ? table.at(sequence, kv_head) : number;
  }
  HEEDFUL_RULE bool is_one() const { return !table && number == 1.0F; }
};

}  // namespace heedful::core
