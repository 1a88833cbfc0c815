// The C ABI that describes this build and this machine.
#include <unistd.h>

#include <fstream>
#include <string>

#include "api/dispatch.hpp"
#include "api/fixed_text.hpp"
#include "api/gpus.hpp"
#include "api/status.hpp"
#include "api/versioned.hpp"
#include "cpu/backend.hpp"

namespace heedful::api {
namespace {

constexpr int32_t kMaxThreads = 4096;  // OpenMP ends the process if it cannot start the threads that it is asked for

void check_index(int32_t index, int32_t count) {
  if (index < 0 || index >= count) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "index: got ", index, "; expected 0 to ", count - 1);
  }
}

heedful_backend_info describe_backend(int32_t index) {
  check_index(index, heedful_backend_count());
  const BackendEntry& entry = backend_table()[index];
  heedful_backend_info info{};
  copy_text(info.name, entry.name);
  info.device_kind = entry.device_kind;
  info.built = entry.instance != nullptr ? 1 : 0;
  copy_text(info.detail, why_unusable(entry, 0));
  if (entry.instance == nullptr) return info;

  const int32_t devices = entry.device_kind == HEEDFUL_DEVICE_CPU ? 1 : gpu_count();
  for (int32_t device = 0; device < devices && info.usable == 0; ++device) {
    if (!entry.instance().runs_on(device)) continue;
    info.usable = 1;
    copy_text(info.detail, entry.instance().detail(device));
  }
  return info;
}

std::string cpu_name() {
  std::ifstream listing("/proc/cpuinfo");
  for (std::string line; std::getline(listing, line);) {
    const size_t separator = line.find(": ");
    if (line.starts_with("model name") && separator != std::string::npos) return line.substr(separator + 2);
  }
  return "CPU";
}

heedful_device_info describe_device(int32_t index) {
  heedful_device_info info{};
  if (index == 0) {
    info.device = {HEEDFUL_DEVICE_CPU, 0};
    copy_text(info.name, cpu_name());
    info.processors = cpu::thread_count();
    info.memory_bytes = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
    return info;
  }
  check_index(index, 1 + gpu_count());
  const gpu::Device& gpu = gpus().list[index - 1];
  info.device = {HEEDFUL_DEVICE_CUDA, index - 1};
  copy_text(info.name, gpu.name);
  info.processors = gpu.sms;
  info.compute_capability = gpu.compute_capability;
  info.memory_bytes = gpu.memory_bytes;
  return info;
}

void set_cpu_threads(int32_t threads) {
  if (threads < 0 || threads > kMaxThreads) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "threads: got ", threads, "; expected 1 to ", kMaxThreads,
               ", or 0 for the default");
  }
  cpu::set_thread_count(threads);
}

}  // namespace
}  // namespace heedful::api

namespace api = heedful::api;

int32_t heedful_backend_count() { return static_cast<int32_t>(api::backend_table().size()); }

heedful_status heedful_backend_describe(int32_t index, heedful_backend_info* info) {
  return api::guarded([&] { api::store_versioned("info", info, api::describe_backend(index)); });
}

int32_t heedful_device_count() {
  int32_t gpus = 0;
  api::guarded([&] { gpus = api::gpu_count(); });
  return 1 + gpus;
}

heedful_status heedful_device_describe(int32_t index, heedful_device_info* info) {
  return api::guarded([&] { api::store_versioned("info", info, api::describe_device(index)); });
}

heedful_status heedful_set_cpu_threads(int32_t threads) {
  return api::guarded([&] { api::set_cpu_threads(threads); });
}
