#include "api/versioned.hpp"

namespace heedful::api {
namespace {

constexpr size_t kLargestStruct = 16384;  // far beyond any growth, and far below a stray address

}  // namespace

void check_struct_size(const char* name, size_t size) {
  if (size <= sizeof(size_t) || size > kLargestStruct || size % alignof(size_t) != 0) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, name, ": got struct_size ", size, "; start the struct from HEEDFUL_INIT");
  }
}

void check_unknown_fields(const char* name, const void* fields, size_t size, size_t known_size) {
  const auto* bytes = static_cast<const unsigned char*>(fields);
  for (size_t offset = known_size; offset < size; ++offset) {
    if (bytes[offset] != 0) {
      core::fail(HEEDFUL_UNSUPPORTED, name, ": sets an option at byte ", offset, ", but heedful ", heedful_version(),
                 " knows only the first ", known_size, " bytes; leave it zero, or load a newer library");
    }
  }
}

}  // namespace heedful::api
