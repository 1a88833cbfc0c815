// Structs that begin with `struct_size`, from callers built against an older or newer header.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "core/error.hpp"

namespace heedful::api {

// Refuses a size that no version of a struct has had: 0, that of a pointer, or stack garbage.
void check_struct_size(const char* name, size_t size);
// Refuses a newer struct that sets a field which this version would ignore.
void check_unknown_fields(const char* name, const void* fields, size_t size, size_t known_size);

template <class T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) core::fail(HEEDFUL_INVALID_ARGUMENT, name, ": got NULL; it is required");
  return *pointer;
}

// The caller's struct as this version defines it. Fields that it lacks, or all for NULL, have their defaults.
template <class T>
class Versioned {
 public:
  Versioned(const char* name, const T* given) : fields_(given != nullptr ? given : &kDefaults) {
    if (given == nullptr || given->struct_size == sizeof(T)) [[likely]] {
      return;
    }
    check_struct_size(name, given->struct_size);
    check_unknown_fields(name, given, given->struct_size, sizeof(T));
    converted_ = kDefaults;
    std::memcpy(&converted_, given, std::min(given->struct_size, sizeof(T)));
    fields_ = &converted_;
  }
  Versioned(const Versioned&) = delete;
  Versioned& operator=(const Versioned&) = delete;

  const T& operator*() const { return *fields_; }
  const T* operator->() const { return fields_; }

 private:
  static constexpr T kDefaults{};

  const T* fields_;
  T converted_;  // left uninitialised on the usual path, for speed
};

// Fills as much of a result as the caller's struct holds, and zeroes any fields that this version lacks.
template <class T>
void store_versioned(const char* name, T* destination, T result) {
  const size_t size = required(name, destination).struct_size;
  check_struct_size(name, size);
  result.struct_size = size;
  std::memset(destination, 0, size);
  std::memcpy(destination, &result, std::min(size, sizeof(T)));
}

}  // namespace heedful::api
