#include "api/dispatch.hpp"

#include <array>
#include <cstdlib>
#include <string_view>

#include "api/gpus.hpp"
#include "core/error.hpp"
#include "cpu/backend.hpp"
#include "cuda/sm100/backend.hpp"
#include "cuda/sm80/backend.hpp"
#include "cuda/sm90/backend.hpp"

namespace heedful::api {
namespace {

constexpr auto kBackends = std::to_array<BackendEntry>({
    {"cpu", HEEDFUL_DEVICE_CPU, cpu::backend},
#ifdef HEEDFUL_WITH_SM75
    {"sm75", HEEDFUL_DEVICE_CUDA, sm80::turing_backend},
#else
    {"sm75", HEEDFUL_DEVICE_CUDA, nullptr},
#endif
#ifdef HEEDFUL_WITH_SM80
    {"sm80", HEEDFUL_DEVICE_CUDA, sm80::backend},
#else
    {"sm80", HEEDFUL_DEVICE_CUDA, nullptr},
#endif
#ifdef HEEDFUL_WITH_SM90
    {"sm90", HEEDFUL_DEVICE_CUDA, sm90::backend},
#else
    {"sm90", HEEDFUL_DEVICE_CUDA, nullptr},
#endif
#ifdef HEEDFUL_WITH_SM100
    {"sm100", HEEDFUL_DEVICE_CUDA, sm100::backend, true},
#else
    {"sm100", HEEDFUL_DEVICE_CUDA, nullptr, true},
#endif
});

bool exists(int32_t kind, int32_t device) { return kind == HEEDFUL_DEVICE_CPU || has_gpu(device); }

bool is_usable(const BackendEntry& entry, int32_t device) {
  return entry.instance != nullptr && exists(entry.device_kind, device) && entry.instance().runs_on(device);
}

const BackendEntry& fastest_backend(int32_t kind, int32_t device) {
  for (size_t index = kBackends.size(); index-- > 0;) {
    const BackendEntry& entry = kBackends[index];
    if (entry.device_kind == kind && !entry.only_by_name && is_usable(entry, device)) return entry;
  }
  require_gpu(device);
  std::string reasons;
  for (const BackendEntry& entry : kBackends) {
    if (entry.device_kind != kind) continue;
    reasons += core::concat("; ", entry.name, ": ",
                            is_usable(entry, device) ? "runs only when named" : why_unusable(entry, device));
  }
  core::fail(HEEDFUL_UNSUPPORTED, "backend: none runs on cuda:", device, reasons);
}

// `source` is the option or the environment variable.
const BackendEntry& named_backend(const char* source, std::string_view name, int32_t kind, int32_t device) {
  for (const BackendEntry& entry : kBackends) {
    if (name != entry.name) continue;
    if (entry.device_kind != kind) {
      core::fail(HEEDFUL_UNSUPPORTED, source, ": got ", name, ", but the tensors are on ",
                 kind == HEEDFUL_DEVICE_CPU ? "the CPU" : "a GPU", "; move them, or leave the back end unset");
    }
    if (!is_usable(entry, device)) {
      core::fail(HEEDFUL_UNSUPPORTED, source, ": got ", name, ", which cannot run: ", why_unusable(entry, device));
    }
    return entry;
  }
  std::string names;
  for (const BackendEntry& entry : kBackends) names += core::concat(names.empty() ? "" : ", ", entry.name);
  core::fail(HEEDFUL_INVALID_ARGUMENT, source, ": got \"", name, "\"; expected one of ", names);
}

const BackendEntry& choose_backend(const char* requested, int32_t kind, int32_t device) {
  if (requested != nullptr) return named_backend("backend", requested, kind, device);
  const char* variable = std::getenv("HEEDFUL_BACKEND");
  if (variable != nullptr && *variable != '\0') return named_backend("HEEDFUL_BACKEND", variable, kind, device);
  return fastest_backend(kind, device);
}

}  // namespace

std::span<const BackendEntry> backend_table() { return kBackends; }

std::string why_unusable(const BackendEntry& entry, int32_t device) {
  if (entry.instance == nullptr) return "not built, because " HEEDFUL_WHY_NOT_BUILT;
  if (!exists(entry.device_kind, device)) return why_no_gpu(device);
  return entry.instance().runs_on(device) ? "" : entry.instance().detail(device);
}

Target choose_target(const heedful_execution& execution, heedful_device device) {
  const bool on_cpu = device.kind == HEEDFUL_DEVICE_CPU;
  if (on_cpu && execution.stream != nullptr) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "stream: got one, but the tensors are on the CPU, where a call runs at once ",
               "and waits for no stream; leave it NULL");
  }
  const int32_t index = on_cpu ? 0 : device.index;
  const BackendEntry& entry = choose_backend(execution.backend, device.kind, index);
  return {entry.instance(), entry.name, index};
}

core::Execution backend_execution(const heedful_execution& execution, const Target& target) {
  return {.device = target.device,
          .stream = execution.stream,
          .workspace = execution.workspace,
          .errors = reinterpret_cast<core::Fault*>(execution.errors),
          .interrupt = execution.interrupt};
}

}  // namespace heedful::api
