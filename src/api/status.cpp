#include "api/status.hpp"

#include <array>
#include <exception>
#include <new>

#include "api/fixed_text.hpp"
#include "core/error.hpp"

namespace heedful::api {
namespace {

// Of fixed size, so that running out of memory can be reported.
thread_local std::array<char, 1024> last_error{};

heedful_status record(heedful_status status, const char* message) noexcept {
  copy_text(last_error, message);
  return status;
}

}  // namespace

heedful_status record_current_exception() noexcept {
  try {
    throw;
  } catch (const core::Error& error) {
    return record(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return record(HEEDFUL_RUNTIME_ERROR, "out of host memory");
  } catch (const std::exception& error) {
    return record(HEEDFUL_RUNTIME_ERROR, error.what());
  } catch (...) {
    return record(HEEDFUL_RUNTIME_ERROR, "an unknown failure");
  }
}

}  // namespace heedful::api

const char* heedful_last_error() { return heedful::api::last_error.data(); }

const char* heedful_version() { return HEEDFUL_VERSION_TEXT; }
