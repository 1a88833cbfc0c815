#include "cuda/runtime.hpp"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>

#include "core/error.hpp"
#include "cuda/devices.hpp"

namespace heedful::gpu {
namespace {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  core::fail(HEEDFUL_RUNTIME_ERROR, "CUDA could not ", action, ": ", cudaGetErrorString(status));
}

// Driver functions are looked up through the runtime, so that the library loads where there is no driver.
template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned kFirstVersionWithTensorMaps = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kFirstVersionWithTensorMaps, cudaEnableDefault, nullptr),
        "reach the driver");
  if (function == nullptr) core::fail(HEEDFUL_RUNTIME_ERROR, "the CUDA driver lacks ", name, "; update it");
  return reinterpret_cast<Function*>(function);
}

struct Driver {
  decltype(cuCtxGetCurrent)* get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set_context = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  decltype(cuCtxGetDevice)* get_device = driver_function<decltype(cuCtxGetDevice)>("cuCtxGetDevice");
  decltype(cuTensorMapEncodeTiled)* encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

Devices query_devices() {
  Devices found;
  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
  for (int index = 0; status == cudaSuccess && index < count; ++index) {
    cudaDeviceProp properties{};
    status = cudaGetDeviceProperties(&properties, index);
    const auto megahertz = [&](cudaDeviceAttr clock) {
      int kilohertz = 0;
      if (status == cudaSuccess) status = cudaDeviceGetAttribute(&kilohertz, clock, index);
      return static_cast<float>(kilohertz) / 1000;
    };
    // Memory moves data on both edges of its clock.
    const float bytes_per_clock = static_cast<float>(properties.memoryBusWidth) / 4;
    found.list.push_back({.name = properties.name,
                          .compute_capability = (properties.major * 10) + properties.minor,
                          .sms = properties.multiProcessorCount,
                          .memory_bytes = properties.totalGlobalMem,
                          .shared_bytes = properties.sharedMemPerMultiprocessor,
                          .l2_bytes = static_cast<size_t>(properties.l2CacheSize),
                          .megahertz = megahertz(cudaDevAttrClockRate),
                          .dram_bytes_per_microsecond = megahertz(cudaDevAttrMemoryClockRate) * bytes_per_clock});
  }
  if (status != cudaSuccess) {
    cudaGetLastError();
    found = {.list = {}, .why_none = cudaGetErrorString(status)};
  }
  return found;
}

// Lets this thread allocate while it captures a graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Raises the kernel's shared memory limit on first use. Returns whether its code for this device supports PDL.
bool prepare(const Kernel& kernel, int32_t device) {
  constexpr int kFirstPdlVersion = 90;
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if ((kernel.prepared_devices.load(std::memory_order_acquire) & bit) != 0)
    return (kernel.pdl_devices.load() & bit) != 0;
  const size_t shared_bytes = std::min<size_t>(kernel.shared_bytes, devices().list[device].max_cta_bytes());
  check(cudaFuncSetAttribute(kernel.entry, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes)),
        "load a kernel");
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel.entry), "load a kernel");
  const bool supports_pdl = attributes.ptxVersion >= kFirstPdlVersion;
  if (supports_pdl) kernel.pdl_devices.fetch_or(bit);
  kernel.prepared_devices.fetch_or(bit, std::memory_order_release);
  return supports_pdl;
}

}  // namespace

const Devices& devices() {
  static const Devices found = query_devices();
  return found;
}

DeviceScope::DeviceScope(int32_t device) {
  CUdevice current = -1;
  if (driver().get_device(&current) == CUDA_SUCCESS && current == device) return;
  CUcontext context = nullptr;
  driver().get_context(&context);
  check(cudaSetDevice(device), "select the tensors' device");
  previous_context_ = context;
  switched_ = true;
}

DeviceScope::~DeviceScope() {  // NOLINT(bugprone-exception-escape): the constructor has already reached the driver
  if (switched_) driver().set_context(static_cast<CUcontext>(previous_context_));
}

void launch_untyped(const Kernel& kernel, Grid grid, const core::Execution& execution, const void* parameter) {
  const bool is_hopper_code = prepare(kernel, execution.device);
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = grid.uses_pdl ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  const cudaLaunchConfig_t config{.gridDim = {grid.ctas, grid.rows},
                                  .blockDim = kernel.threads,
                                  .dynamicSmemBytes = grid.shared_bytes != 0 ? grid.shared_bytes : kernel.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(execution.stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = is_hopper_code ? 1U + (grid.cluster > 1 ? 1U : 0U) : 0U};
  void* argument = const_cast<void*>(parameter);
  check(cudaLaunchKernelExC(&config, kernel.entry, &argument), "launch a kernel");
}

TensorMap encode_tensor_map(const TensorMapShape& shape) {
  constexpr std::array<uint32_t, 5> kEveryElement{1, 1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      driver().encode(&map, shape.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                      shape.sizes.size(), const_cast<void*>(shape.base), shape.sizes.data(), shape.byte_strides.data(),
                      shape.box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) core::fail(HEEDFUL_RUNTIME_ERROR, "CUDA could not describe a tensor: error ", status);
  return std::bit_cast<TensorMap>(map);
}

core::Fault* create_error_record(int32_t device) {
  const DeviceScope scope(device);
  const RelaxedCapture relaxed;
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, sizeof(core::Fault), cudaHostAllocMapped | cudaHostAllocPortable),
        "allocate an error record");
  return new (memory) core::Fault{};
}

void destroy_error_record(core::Fault* record) { check(cudaFreeHost(record), "free an error record"); }

core::Fault take_recorded_fault(int32_t device, core::Fault* record) {
  const DeviceScope scope(device);
  check(cudaDeviceSynchronize(), "finish the device's work");
  core::Fault fault;
  check(cudaMemcpy(&fault, record, sizeof(fault), cudaMemcpyDefault), "read the error record");
  if (fault) {
    const core::Fault none;
    check(cudaMemcpy(record, &none, sizeof(none), cudaMemcpyDefault), "clear the error record");
    check(cudaDeviceSynchronize(), "clear the error record");
  }
  return fault;
}

}  // namespace heedful::gpu
