// Alignment rules: whether a tensor's rows allow vectorized loads and stores.
#pragma once

#include <bit>
#include <cstdint>

#include "core/problem.hpp"

namespace heedful::gpu {

inline constexpr int kAlignment = core::kGpuRowAlignment;
inline constexpr int kVecChannels = 8;          // a vec is the adjacent channels that one thread moves together
inline constexpr int kMaxLatentChannels = 512;  // in MLA
inline constexpr int kMaxRopeChannels = 64;     // in MLA

class SharedCounter;
inline constexpr size_t kCounterBytes = 8;

inline bool has_aligned_rows(const core::HeadTensor& tensor) {
  const int64_t strides = tensor.outer_stride | tensor.token_stride | tensor.head_stride;
  const auto bytes = static_cast<uint64_t>(strides * core::element_bytes(tensor.dtype));
  return (std::bit_cast<uintptr_t>(tensor.data) | bytes) % kAlignment == 0;
}

// A thread moves two vecs at a time, so that it holds whole RoPE pairs.
inline bool can_vectorize(const core::HeadTensor& tensor, int32_t dim) {
  return has_aligned_rows(tensor) && dim % (2 * kVecChannels) == 0;
}

// Whether rows of the output are whole, aligned 16-byte chunks.
inline bool has_output_in_chunks(const core::Problem& problem) {
  return problem.shape.dim_v * core::element_bytes(problem.out.dtype) % kAlignment == 0 &&
         has_aligned_rows(problem.out);
}
inline bool has_16_bit_output_in_chunks(const core::Problem& problem) {
  return core::is_16_bit(problem.out.dtype) && has_output_in_chunks(problem);
}

inline bool can_vectorize_rotary(const core::Rotary& rotary) {
  const auto is_aligned = [](const core::FloatMatrix& table) {
    return table.column_stride == 1 &&
           has_aligned_rows(
               {.data = const_cast<void*>(table.data), .token_stride = table.row_stride, .dtype = table.dtype});
  };
  return !rotary || (rotary.width % (2 * kVecChannels) == 0 && is_aligned(rotary.cos) && is_aligned(rotary.sin));
}

inline bool has_vectorized_queries(const core::Problem& problem) {
  return can_vectorize(problem.q, problem.shape.dim) && can_vectorize_rotary(problem.rotary) &&
         (!problem.q_latent || can_vectorize(problem.q_latent, problem.shape.dim_v));
}

inline bool can_vectorize_append(const core::AppendProblem& problem) {
  const core::Shape& shape = problem.shape;
  return can_vectorize(problem.k, shape.dim) && can_vectorize(problem.k_new, shape.dim) &&
         can_vectorize(problem.v, shape.dim_v) && can_vectorize(problem.v_new, shape.dim_v) &&
         can_vectorize_rotary(problem.rotary);
}

}  // namespace heedful::gpu
