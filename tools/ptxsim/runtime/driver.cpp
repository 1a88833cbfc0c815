// The functions of the CUDA driver that are reached through the runtime.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <map>

#include "ptxsim/machine/tensor_map.hpp"
#include "ptxsim/runtime/state.hpp"

namespace ptxsim {
namespace {

// A context is its device's entry in the list.
CUresult get_context(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(Machine::instance().devices.data() + RuntimeState::instance().current_device);
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext context) {
  cudaSetDevice(static_cast<int>(reinterpret_cast<Device*>(context) - Machine::instance().devices.data()));
  return CUDA_SUCCESS;
}

CUresult get_device(CUdevice* device) {
  cudaGetDevice(device);
  return CUDA_SUCCESS;
}

CUresult get_context_id(CUcontext /*current*/, unsigned long long* id) {
  *id = RuntimeState::instance().current_device;
  return CUDA_SUCCESS;
}

// No context ends here, so an address is as good as an id.
CUresult get_pointer_attribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute != CU_POINTER_ATTRIBUTE_BUFFER_ID) return CUDA_ERROR_NOT_SUPPORTED;
  *static_cast<unsigned long long*>(value) = address;
  return CUDA_SUCCESS;
}

uint32_t bytes_of(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return 2;
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32: return 4;
    default: return 0;
  }
}

bool spans_large_memory(const TensorMap& map) {
  auto span = static_cast<double>(map.byte_strides[0]);
  for (size_t axis = 0; axis < map.axes; ++axis)
    span += static_cast<double>(map.sizes[axis] - 1) * static_cast<double>(map.byte_strides[axis]);
  return span >= TensorMap::kLargeBytes;
}

// Refuses what the driver's manual rules out; and as not supported, what is not simulated.
CUresult encode_tensor_map(CUtensorMap* result, CUtensorMapDataType type, cuuint32_t axes, void* base,
                           const cuuint64_t* sizes, const cuuint64_t* byte_strides, const cuuint32_t* box,
                           const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                           CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                           CUtensorMapFloatOOBfill fill) {
  constexpr uint64_t kMaxSize = uint64_t{1} << 32U;
  constexpr uint64_t kStrideLimit = uint64_t{1} << 40U;
  constexpr uint32_t kMaxBox = 256;
  constexpr int kBlackwell = 100;
  if (bytes_of(type) == 0 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || swizzle > CU_TENSOR_MAP_SWIZZLE_128B ||
      fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  TensorMap map{.base = std::bit_cast<uint64_t>(base),
                .axes = static_cast<uint16_t>(axes),
                .swizzle_span = kChunkBytes << swizzle};
  if (axes == 0 || axes > TensorMap::kMaxAxes || map.base % kChunkBytes != 0) return CUDA_ERROR_INVALID_VALUE;
  for (size_t axis = 0; axis < axes; ++axis) {
    if (element_strides[axis] != 1) return CUDA_ERROR_NOT_SUPPORTED;
    const uint64_t stride = axis == 0 ? 0 : byte_strides[axis - 1];
    if (sizes[axis] == 0 || sizes[axis] > kMaxSize || box[axis] == 0 || box[axis] > kMaxBox || stride >= kStrideLimit ||
        stride % kChunkBytes != 0) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    map.sizes[axis] = sizes[axis];
    map.byte_strides[axis] = axis == 0 ? bytes_of(type) : stride;
    map.box[axis] = box[axis];
  }
  const bool is_swizzled = swizzle != CU_TENSOR_MAP_SWIZZLE_NONE;
  if (map.row_bytes() % kChunkBytes != 0 || (is_swizzled && map.row_bytes() > map.swizzle_span))
    return CUDA_ERROR_INVALID_VALUE;
  if (RuntimeState::instance().device().capability >= kBlackwell && spans_large_memory(map))
    map.flags = TensorMap::kIsLarge;
  static_assert(sizeof(map) <= sizeof(*result));
  *result = {};
  std::memcpy(result, &map, sizeof(map));
  return CUDA_SUCCESS;
}

}  // namespace
}  // namespace ptxsim

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/, cudaDriverEntryPointQueryResult* status) {
  const std::map<std::string_view, void*> functions{
      {"cuCtxGetCurrent", reinterpret_cast<void*>(ptxsim::get_context)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(ptxsim::set_context)},
      {"cuCtxGetDevice", reinterpret_cast<void*>(ptxsim::get_device)},
      {"cuCtxGetId", reinterpret_cast<void*>(ptxsim::get_context_id)},
      {"cuPointerGetAttribute", reinterpret_cast<void*>(ptxsim::get_pointer_attribute)},
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(ptxsim::encode_tensor_map)},
  };
  return ptxsim::guarded([&] {
    if (!functions.contains(name)) ptxsim::fail("not simulated: ", name);
    *function = functions.at(name);
    if (status != nullptr) *status = cudaDriverEntryPointSuccess;
  });
}
