// The C ABI of the record in which a GPU reports bad index data. The CPU reports at once, and needs none.
#include "api/gpus.hpp"
#include "api/status.hpp"
#include "api/versioned.hpp"
#include "core/fault.hpp"

namespace heedful::api {
namespace {

bool is_gpu(heedful_device device) {
  if (device.kind == HEEDFUL_DEVICE_CPU) return false;
  if (device.kind != HEEDFUL_DEVICE_CUDA) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "device: got kind ", device.kind, "; expected a HEEDFUL_DEVICE_ constant");
  }
  require_gpu(device.index);
  return true;
}

heedful_error_record* create_record(heedful_device device) {
  if (!is_gpu(device)) return nullptr;
  if constexpr (kWithCuda) return reinterpret_cast<heedful_error_record*>(gpu::create_error_record(device.index));
  return nullptr;
}

void destroy_record([[maybe_unused]] heedful_error_record* record) {
  if constexpr (kWithCuda) {
    if (record != nullptr) gpu::destroy_error_record(reinterpret_cast<core::Fault*>(record));
  }
}

void check_record(heedful_device device, [[maybe_unused]] heedful_error_record* record) {
  if (!is_gpu(device)) return;
  if constexpr (kWithCuda) {
    auto* words = reinterpret_cast<core::Fault*>(&required("record", record));
    if (const core::Fault fault = gpu::take_recorded_fault(device.index, words)) {
      core::fail(HEEDFUL_BAD_INDEX_DATA, core::describe(fault));
    }
  }
}

heedful_error_record* context_record(heedful_device device) {
  if (!is_gpu(device)) return nullptr;
  if constexpr (kWithCuda) return reinterpret_cast<heedful_error_record*>(gpu::context_record(device.index));
  return nullptr;
}

void check_context_records(heedful_device device) {
  if (!is_gpu(device)) return;
  if constexpr (kWithCuda) {
    for (core::Fault* record : gpu::living_context_records(device.index)) {
      check_record(device, reinterpret_cast<heedful_error_record*>(record));
    }
  }
}

}  // namespace
}  // namespace heedful::api

namespace api = heedful::api;

heedful_status heedful_error_record_create(heedful_device device, heedful_error_record** record) {
  return api::guarded([&] {
    heedful_error_record*& result = api::required("record", record);
    result = api::create_record(device);
  });
}

heedful_status heedful_error_record_destroy(heedful_error_record* record) {
  return api::guarded([&] { api::destroy_record(record); });
}

heedful_status heedful_check_errors(heedful_device device, heedful_error_record* record) {
  return api::guarded([&] { api::check_record(device, record); });
}

heedful_status heedful_context_record(heedful_device device, heedful_error_record** record) {
  return api::guarded([&] {
    heedful_error_record*& result = api::required("record", record);
    result = api::context_record(device);
  });
}

heedful_status heedful_check_context_records(heedful_device device) {
  return api::guarded([&] { api::check_context_records(device); });
}
