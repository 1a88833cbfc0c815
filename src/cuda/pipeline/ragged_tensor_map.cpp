#include "cuda/pipeline/ragged_tensor_map.hpp"

#include <numeric>
#include <utility>

#include "cuda/layout.hpp"
#include "plan/key_copy.hpp"

namespace heedful::inline pipeline {
namespace {

constexpr int64_t kMaxBoxTokens = 256;
constexpr int32_t kBoxRowBytes = 128;

// The slide axis's stride in elements: a power of two, and at least 16 bytes in a tensor with aligned rows.
int64_t slide_step(const core::HeadTensor& tensor) {
  return std::gcd(std::gcd(tensor.outer_stride, tensor.token_stride), int64_t{RaggedTensorMap::kWrap});
}

gpu::TensorMapShape shape_of(const core::HeadTensor& tensor, int32_t heads, int32_t dim, BoxShape box,
                             const void* readable) {
  constexpr uint64_t kWrapBytes = uint64_t{1} << 34U;  // 2^64 / kWrap
  const int32_t element_bytes = core::element_bytes(tensor.dtype);
  const auto bytes = [&](int64_t stride) { return static_cast<uint64_t>(stride * element_bytes); };
  const auto size = [](int32_t count) { return static_cast<uint64_t>(count); };
  const int64_t step = slide_step(tensor);
  return {
      .base = tensor.outers == 0 || tensor.tokens == 0 ? readable : tensor.data,
      .element_bytes = element_bytes,
      .sizes = {size(dim), size(heads), size(box.tokens), size(core::kMaxTokens), size(RaggedTensorMap::kWrap + 1)},
      .byte_strides = {bytes(tensor.head_stride), bytes(tensor.token_stride), bytes(step), kWrapBytes - bytes(step)},
      .box = {static_cast<uint32_t>(kBoxRowBytes / element_bytes), static_cast<uint32_t>(box.heads),
              static_cast<uint32_t>(box.tokens), 1, 1},
  };
}

RaggedTensorMap encode(const core::HeadTensor& tensor, const gpu::TensorMapShape& shape, int32_t box_tokens) {
  const int64_t step = slide_step(tensor);
  return {gpu::encode_tensor_map(shape), static_cast<int32_t>(tensor.outer_stride / step),
          static_cast<int32_t>(tensor.token_stride / step), box_tokens};
}

}  // namespace

bool has_tensor_map(const core::HeadTensor& tensor) {
  constexpr int64_t kStrideLimit = int64_t{1} << 39U;  // 2^40 bytes
  const int64_t strides = tensor.outer_stride | tensor.token_stride | tensor.head_stride;
  if (strides < 0 || strides >= kStrideLimit || !gpu::has_aligned_rows(tensor)) return false;
  const auto step = static_cast<double>(slide_step(tensor));
  const auto steps = [&](int64_t count, int64_t stride) {
    return static_cast<double>(count) * static_cast<double>(stride) / step;
  };
  const double box_steps = steps(kMaxBoxTokens, tensor.token_stride);
  return box_steps < RaggedTensorMap::kWrap &&
         steps(tensor.outers, tensor.outer_stride) + steps(tensor.tokens, tensor.token_stride) + box_steps <
             core::kMaxTokens;
}

bool loads_by_tma(const core::Problem& problem, int32_t box_tokens) {
  constexpr int32_t kSwizzleRows = 8;  // TMA writes whole periods of the swizzle
  const core::HeadTensor keys = plan::reads_key_copy(problem) ? plan::key_copy(problem, nullptr) : problem.k;
  return box_tokens % kSwizzleRows == 0 && has_tensor_map(keys) && has_tensor_map(problem.v);
}

RaggedTensorMap make_tensor_map(const core::HeadTensor& tensor, int32_t heads, int32_t dim, BoxShape box,
                                const void* readable) {
  return encode(tensor, shape_of(tensor, heads, dim, box, readable), box.tokens);
}

LastPanel make_last_panel(const core::HeadTensor& tensor, int32_t heads, int32_t dim, int32_t first_channel,
                          BoxShape box, const void* readable) {
  gpu::TensorMapShape shape = shape_of(tensor, heads, dim, box, readable);
  const int32_t chunk_channels = gpu::kAlignment / shape.element_bytes;
  const int32_t chunks = core::max(core::ceil_div(dim - first_channel, chunk_channels), 1);
  shape.box[0] = static_cast<uint32_t>(chunks * chunk_channels);
  return {gpu::encode_tensor_map(shape), chunks};
}

RaggedTensorMap make_panel_map(const core::HeadTensor& tensor, int32_t dim, int32_t panels, int32_t tokens,
                               const void* readable) {
  const int32_t channels = kBoxRowBytes / core::element_bytes(tensor.dtype);
  gpu::TensorMapShape shape = shape_of(tensor, dim / channels, channels, {panels, tokens}, readable);
  shape.byte_strides[0] = kBoxRowBytes;
  std::swap(shape.byte_strides[0], shape.byte_strides[1]);
  std::swap(shape.sizes[1], shape.sizes[2]);
  std::swap(shape.box[1], shape.box[2]);
  return encode(tensor, shape, tokens);
}

}  // namespace heedful::inline pipeline
