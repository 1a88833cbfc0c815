// The CUDA runtime's calls about devices, memory and errors, and the simulator's own.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <utility>

#include "ptxsim/runtime/state.hpp"

using ptxsim::guarded;
using ptxsim::Machine;
using ptxsim::RuntimeState;

namespace {

std::map<void*, std::vector<std::byte>> host_allocations;

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

int ptxsim_add_device(int capability, int sms, size_t shared_bytes) {
  Machine::instance().devices.push_back({capability, sms, shared_bytes});
  return static_cast<int>(Machine::instance().devices.size()) - 1;
}

void ptxsim_seed(uint64_t seed) { Machine::instance().schedule.seed(seed); }
void ptxsim_map(const void* start, size_t bytes) { Machine::instance().global.map(start, bytes); }
void ptxsim_unmap(const void* start, size_t bytes) { Machine::instance().global.unmap(start, bytes); }

const char* ptxsim_synchronize() {
  cudaDeviceSynchronize();
  return cudaGetLastError() == cudaSuccess ? nullptr : RuntimeState::instance().report.c_str();
}

cudaError_t cudaDeviceSynchronize() {
  return guarded([] { Machine::instance().run(); });
}

cudaError_t cudaGetLastError() { return std::exchange(RuntimeState::instance().last_error, cudaSuccess); }
const char* cudaGetErrorString(cudaError_t /*error*/) { return RuntimeState::instance().report.c_str(); }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(Machine::instance().devices.size());
  return guarded([] { RuntimeState::instance().device(); });
}

cudaError_t cudaGetDevice(int* device) {
  *device = RuntimeState::instance().current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  RuntimeState::instance().current_device = device;
  return guarded([] { RuntimeState::instance().device(); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  const ptxsim::Device& device = Machine::instance().devices.at(index);
  *properties = {};
  std::snprintf(properties->name, sizeof(properties->name), "simulated sm_%d", device.capability);
  properties->major = device.capability / 10;
  properties->minor = device.capability % 10;
  properties->multiProcessorCount = device.sms;
  properties->sharedMemPerMultiprocessor = device.shared_bytes;
  // Each SM gets an H100's share of L2 and of the memory bus, so that small simulated GPUs plan as large ones do.
  properties->l2CacheSize = device.sms * 384 * 1024;
  properties->memoryBusWidth = device.sms * 40;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index) {
  return guarded([&] {
    switch (attribute) {
      case cudaDevAttrMultiProcessorCount: *value = Machine::instance().devices.at(index).sms; break;
      case cudaDevAttrClockRate: *value = 1'980'000; break;
      case cudaDevAttrMemoryClockRate: *value = 2'619'000; break;
      default: ptxsim::fail("not simulated: device attribute ", attribute);
    }
  });
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  std::vector<std::byte> allocation(bytes, ptxsim::kPoison);
  *memory = allocation.data();
  host_allocations[*memory] = std::move(allocation);
  ptxsim_map(*memory, bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) {
  ptxsim_unmap(memory, host_allocations.at(memory).size());
  host_allocations.erase(memory);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/) {
  const cudaError_t status = cudaDeviceSynchronize();
  std::memcpy(to, from, bytes);
  return status;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t /*stream*/) {
  const cudaError_t status = cudaDeviceSynchronize();
  std::memset(to, value, bytes);
  return status;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
