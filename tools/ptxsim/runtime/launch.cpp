// The CUDA runtime's calls that register and launch kernels. A launch runs at the next synchronisation.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "ptxsim/runtime/kernels.hpp"
#include "ptxsim/runtime/state.hpp"

namespace ptxsim {
namespace {

void apply_cluster(Launch& launch, const Extent& ctas) {
  constexpr uint64_t kMaxCtas = 8;
  launch.ctas = ctas;
  for (size_t axis = 0; axis < ctas.axes.size(); ++axis) {
    if (ctas.size() == 0 || ctas.size() > kMaxCtas || launch.clusters.axes[axis] % ctas.axes[axis] != 0)
      fail("bad launch: clusters of ", ctas.axes[axis], " CTAs along an axis of ", launch.clusters.axes[axis]);
    launch.clusters.axes[axis] /= ctas.axes[axis];
  }
}

void apply(Launch& launch, const cudaLaunchAttribute& attribute) {
  const auto& cluster = attribute.val.clusterDim;
  if (attribute.id == cudaLaunchAttributeClusterDimension) {
    apply_cluster(launch, {{cluster.x, cluster.y, cluster.z}});
  } else if (attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization) {
    launch.uses_pdl = attribute.val.programmaticStreamSerializationAllowed != 0;
  } else if (attribute.id != cudaLaunchAttributePreferredClusterDimension) {
    fail("not simulated: launch attribute ", attribute.id);
  }
}

// Registers are not counted, so more CTAs may run at once than would on hardware.
uint64_t resident_clusters(const Launch& launch, const Kernel& kernel, const Device& device) {
  constexpr uint64_t kMaxCtaThreads = 1024;
  constexpr uint64_t kMaxThreads = 2048;
  constexpr int kFirstCapabilityThatReserves = 80;
  if (launch.clusters.size() == 0 || launch.threads.size() == 0 || launch.threads.size() > kMaxCtaThreads)
    fail("bad launch: ", launch.clusters.size(), " clusters, with CTAs of ", launch.threads.size(), " threads");
  const uint64_t shared = uint64_t{kernel.static_shared_bytes} + launch.dynamic_shared_bytes +
                          (device.capability >= kFirstCapabilityThatReserves ? kReservedSharedBytes : 0);
  if (shared > device.shared_bytes)
    fail("bad launch: a CTA needs ", shared, " bytes of shared memory, and the GPU has ", device.shared_bytes);
  const uint64_t each =
      std::min(device.shared_bytes / std::max<uint64_t>(shared, 1), kMaxThreads / launch.threads.size());
  return std::max<uint64_t>(each * device.sms / launch.ctas.size(), 1);
}

void enqueue(const cudaLaunchConfig_t& config, const void* host_stub, void** arguments) {
  const Device& device = RuntimeState::instance().device();
  Function& function = Function::of(host_stub);
  const std::shared_ptr<const Kernel> kernel = function.kernel_to_launch(device.capability);
  if (config.dynamicSmemBytes > function.max_dynamic_shared_bytes)
    fail("bad launch: ", config.dynamicSmemBytes, " bytes of shared memory, which no attribute has allowed");

  Launch launch;
  launch.clusters = {{config.gridDim.x, config.gridDim.y, config.gridDim.z}};
  launch.threads = {{config.blockDim.x, config.blockDim.y, config.blockDim.z}};
  launch.dynamic_shared_bytes = config.dynamicSmemBytes;
  for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) apply(launch, attribute);
  launch.resident_clusters = resident_clusters(launch, *kernel, device);
  for (const Kernel::Parameter& parameter : kernel->parameters) {
    launch.parameters.resize(size_t{parameter.offset} + parameter.bytes);
    std::memcpy(&launch.parameters[parameter.offset], *arguments++, parameter.bytes);
  }
  Machine::instance().enqueue(kernel, std::move(launch));
}

cudaLaunchConfig_t pushed_config;

}  // namespace
}  // namespace ptxsim

using ptxsim::Function;
using ptxsim::guarded;

// NOLINTBEGIN(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name): the names are CUDA's
extern "C" {

void ptxsim_edit(const char* (*edit)(const char* ptx)) { Function::edit = edit; }

const char* ptxsim_census() {
  static std::string lines;
  return (lines = Function::census()).c_str();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* host_stub, void** arguments) {
  return guarded([&] { ptxsim::enqueue(*config, host_stub, arguments); });
}

cudaError_t cudaFuncSetAttribute(const void* host_stub, cudaFuncAttribute attribute, int value) {
  return guarded([&] {
    if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
      Function::of(host_stub).max_dynamic_shared_bytes = value;
    } else if (attribute != cudaFuncAttributeNonPortableClusterSizeAllowed) {
      ptxsim::fail("not simulated: function attribute ", attribute);
    }
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* host_stub) {
  return guarded([&] {
    *attributes = {};
    attributes->ptxVersion = Function::of(host_stub).target_for(ptxsim::RuntimeState::instance().device().capability);
  });
}

// The rest is what nvcc's generated code calls.
void** __cudaRegisterFatBinary(void* wrapper) { return reinterpret_cast<void**>(new ptxsim::FatBinary(wrapper)); }
void __cudaRegisterFatBinaryEnd(void** /*binary*/) {}
void __cudaUnregisterFatBinary(void** /*binary*/) {}
char __cudaInitModule(void** /*binary*/) { return 1; }
void __cudaRegisterVar(void** /*binary*/, ...) {}  // a kernel that uses one fails by its name

void __cudaRegisterFunction(void** binary, const char* host_stub, char* /*unused*/, const char* symbol, ...) {
  Function::add(host_stub, *reinterpret_cast<ptxsim::FatBinary*>(binary), symbol);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 cta, size_t shared_bytes, cudaStream_t stream) {
  ptxsim::pushed_config = {grid, cta, shared_bytes, stream, nullptr, 0};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* cta, size_t* shared_bytes, void* /*stream*/) {
  *grid = ptxsim::pushed_config.gridDim;
  *cta = ptxsim::pushed_config.blockDim;
  *shared_bytes = ptxsim::pushed_config.dynamicSmemBytes;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* host_stub) {
  *kernel = host_stub;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 cta, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  const cudaLaunchConfig_t config{grid, cta, shared_bytes, stream, nullptr, 0};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 cta, void** arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  return __cudaLaunchKernel(kernel, grid, cta, arguments, shared_bytes, stream);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)
