#include "cuda/instances.hpp"
#include "cuda/packed/kernel.cuh"
#include "cuda/packed/launch.hpp"

namespace heedful::packed {
namespace {

using Instance = gpu::Instance<Config>;

std::string name_of(const Config& config) {
  return core::concat("packed fp16 sums dim ", config.width, config.general ? " general" : "");
}

const Instance& instance(size_t config) {
  static const auto list =
      gpu::list_instances<Instance, true, kConfigs.size()>([]<size_t kIndex>(std::index_sequence<kIndex>) {
        const auto* const entry = reinterpret_cast<const void*>(kernel<kIndex, ScaledFp8Store>);
        return Instance{kConfigs[kIndex], name_of(kConfigs[kIndex]), {entry, kThreads, 0}};
      });
  return list.at(config);
}

}  // namespace

std::string_view kernel_name(size_t config) { return instance(config).name; }

void run(const Launch& launch, const core::Execution& execution) {
  gpu::launch(instance(launch.config).kernel, {.ctas = launch.ctas, .uses_pdl = false}, execution,
              KernelParameters<ScaledFp8Store>{launch.parameters, {}});
}

}  // namespace heedful::packed
