#include "cuda/runtime.hpp"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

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
  decltype(cuCtxGetId)* get_context_id = driver_function<decltype(cuCtxGetId)>("cuCtxGetId");
  decltype(cuPointerGetAttribute)* get_pointer_attribute =
      driver_function<decltype(cuPointerGetAttribute)>("cuPointerGetAttribute");
  decltype(cuTensorMapEncodeTiled)* encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

// The runtime has one error for a driver that is missing and one that is too old, and it names no version.
std::string why_no_devices(cudaError_t status) {
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version == 0) return "no NVIDIA driver was found";
  constexpr int kMajor = CUDART_VERSION / 1000;
  const std::map<int, std::string> first_drivers{{12, " (driver 525)"}, {13, " (driver 580)"}};
  return core::concat("the NVIDIA driver is for CUDA ", version / 1000, ".", version % 1000 / 10,
                      "; this build needs one for CUDA ", kMajor, ".0",
                      first_drivers.contains(kMajor) ? first_drivers.at(kMajor) : "", " or later");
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
    found = {.list = {}, .why_none = why_no_devices(status)};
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

// Unlike an address, this number is never used twice. It is 0 once the memory is gone.
uint64_t allocation_id(const void* memory) {
  unsigned long long id = 0;
  const CUresult status =
      driver().get_pointer_attribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, reinterpret_cast<CUdeviceptr>(memory));
  return status == CUDA_SUCCESS ? id : 0;
}

// A kernel's attributes and pinned memory belong to a CUDA context, and end with it.
struct Context {
  int32_t device;
  uint64_t bit;  // 0 after the 64th context, whose kernels are then prepared at every launch
  std::atomic<core::Fault*> record{nullptr};
  uint64_t record_id = 0;
};

// Contexts are known by their ids, since a new one can have an old one's handle, as it does after cudaDeviceReset.
struct Contexts {
  std::mutex mutex;
  std::map<uint64_t, Context> by_id;
};

Contexts& contexts() {
  static auto* const all = new Contexts;  // never destroyed, since threads may outlive the program's statics
  return *all;
}

// The device must be current.
Context& current_context(int32_t device) {
  unsigned long long id = 0;
  if (const CUresult status = driver().get_context_id(nullptr, &id); status != CUDA_SUCCESS)
    core::fail(HEEDFUL_RUNTIME_ERROR, "CUDA could not identify the current context: error ", status);
  thread_local std::pair<const uint64_t, Context>* last = nullptr;
  if (last == nullptr || last->first != id) {
    const std::scoped_lock lock(contexts().mutex);
    const size_t count = contexts().by_id.size();
    last = &*contexts().by_id.try_emplace(id, device, count < 64 ? uint64_t{1} << count : 0).first;
  }
  return last->second;
}

// Raises the kernel's shared memory limit on first use. Returns whether its code for this device supports PDL.
bool prepare(const Kernel& kernel, int32_t device) {
  constexpr int kFirstPdlVersion = 90;
  const uint64_t bit = current_context(device).bit;
  if ((kernel.prepared_contexts.load(std::memory_order_acquire) & bit) != 0)
    return (kernel.pdl_contexts.load() & bit) != 0;
  const size_t shared_bytes = std::min<size_t>(kernel.shared_bytes, devices().list[device].max_cta_bytes());
  check(cudaFuncSetAttribute(kernel.entry, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes)),
        "load a kernel");
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel.entry), "load a kernel");
  const bool supports_pdl = attributes.ptxVersion >= kFirstPdlVersion;
  if (supports_pdl) kernel.pdl_contexts.fetch_or(bit);
  kernel.prepared_contexts.fetch_or(bit, std::memory_order_release);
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
                                  .blockDim = grid.threads != 0 ? grid.threads : kernel.threads,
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

core::Fault* context_record(int32_t device) {
  const DeviceScope scope(device);
  Context& context = current_context(device);
  if (core::Fault* record = context.record) return record;
  const std::scoped_lock lock(contexts().mutex);
  if (context.record == nullptr) {
    context.record = create_error_record(device);
    const RelaxedCapture relaxed;
    context.record_id = allocation_id(context.record);
  }
  return context.record;
}

std::vector<core::Fault*> living_context_records(int32_t device) {
  const DeviceScope scope(device);
  check(cudaDeviceSynchronize(), "finish the device's work");  // a failed context must not pass for one that has ended
  const std::scoped_lock lock(contexts().mutex);
  std::vector<core::Fault*> records;
  for (const auto& [id, context] : contexts().by_id) {
    if (context.device == device && context.record != nullptr && allocation_id(context.record) == context.record_id)
      records.push_back(context.record);
  }
  return records;
}

}  // namespace heedful::gpu
