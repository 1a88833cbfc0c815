// Element types under their three names: the C ABI's, the frameworks' and DLPack's.
#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <cstdint>
#include <string_view>

#include "core/tensor.hpp"

namespace heedful::python {

// It stands for any type that the C ABI lacks.
inline constexpr heedful_dtype kOtherType = -1;

inline constexpr std::string_view kFloatTypes = "float32, float16, bfloat16, float8_e4m3fn or float8_e5m2";

struct ElementType {
  heedful_dtype dtype;
  const char* name;
  uint8_t dlpack_code;
  uint8_t bytes;
};

constexpr ElementType element_type(core::DType type, DLDataTypeCode code) {
  return {.dtype = static_cast<heedful_dtype>(type),
          .name = core::name_of(type),
          .dlpack_code = static_cast<uint8_t>(code),
          .bytes = static_cast<uint8_t>(core::any_element_bytes(type))};
}

inline constexpr std::array kElementTypes = {
    element_type(core::DType::kBFloat16, kDLBfloat),    element_type(core::DType::kFloat16, kDLFloat),
    element_type(core::DType::kFloat32, kDLFloat),      element_type(core::DType::kInt32, kDLInt),
    element_type(core::DType::kE4M3, kDLFloat8_e4m3fn), element_type(core::DType::kE5M2, kDLFloat8_e5m2),
    element_type(core::DType::kBool, kDLBool),          element_type(core::DType::kInt64, kDLInt),
    element_type(core::DType::kUInt8, kDLUInt),
};

inline heedful_dtype dtype_from(DLDataType type) {
  for (const ElementType& known : kElementTypes) {
    if (known.dlpack_code == type.code && known.bytes * 8 == type.bits * type.lanes) return known.dtype;
  }
  return kOtherType;
}

inline heedful_dtype dtype_from(std::string_view name) {
  for (const ElementType& known : kElementTypes) {
    if (known.name == name) return known.dtype;
  }
  return kOtherType;
}

// These two take a type of the C ABI.
inline const char* name_of(heedful_dtype dtype) { return core::name_of(static_cast<core::DType>(dtype)); }
inline int element_bytes(heedful_dtype dtype) { return core::any_element_bytes(static_cast<core::DType>(dtype)); }

}  // namespace heedful::python
