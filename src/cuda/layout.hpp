// Whether a tensor's rows can be moved in wide, aligned pieces.
#pragma once

#include <bit>
#include <cstdint>

#include "core/problem.hpp"

namespace heedful::gpu {

inline constexpr int kAlignment = core::kGpuRowAlignment;
inline constexpr int kRunChannels = 8;
inline constexpr int kMostLatentChannels = 512;  // these two in MLA
inline constexpr int kMostRopeChannels = 64;

// The workspace's regions start on lines of L2: rows that straddle them cost the copy engine 7% of a prefill.
inline constexpr size_t kLineAlignment = 128;

class SharedCounter;
inline constexpr size_t kCounterBytes = 8;

inline bool has_aligned_rows(const core::HeadTensor& tensor) {
  const int64_t strides = tensor.outer_stride | tensor.token_stride | tensor.head_stride;
  const auto bytes = static_cast<uint64_t>(strides * core::element_bytes(tensor.dtype));
  return (std::bit_cast<uintptr_t>(tensor.data) | bytes) % kAlignment == 0;
}

// Threads move two runs of channels at a time, so that they hold whole rotary pairs.
inline bool moves_in_runs(const core::HeadTensor& tensor, int32_t dim) {
  return has_aligned_rows(tensor) && dim % (2 * kRunChannels) == 0;
}

// Whether rows of the output are whole, aligned chunks.
inline bool has_output_in_chunks(const core::Problem& problem) {
  return problem.shape.dim_v * core::element_bytes(problem.out.dtype) % kAlignment == 0 &&
         has_aligned_rows(problem.out);
}
inline bool has_16_bit_output_in_chunks(const core::Problem& problem) {
  return core::is_16_bit(problem.out.dtype) && has_output_in_chunks(problem);
}

inline bool turns_in_runs(const core::Rotary& rotary) {
  const auto is_aligned = [](const core::FloatMatrix& table) {
    return table.column_stride == 1 &&
           has_aligned_rows(
               {.data = const_cast<void*>(table.data), .token_stride = table.row_stride, .dtype = table.dtype});
  };
  return !rotary || (rotary.width % (2 * kRunChannels) == 0 && is_aligned(rotary.cos) && is_aligned(rotary.sin));
}

inline bool appends_in_runs(const core::AppendProblem& problem) {
  const core::Shape& shape = problem.shape;
  return moves_in_runs(problem.k, shape.dim) && moves_in_runs(problem.k_new, shape.dim) &&
         moves_in_runs(problem.v, shape.dim_v) && moves_in_runs(problem.v_new, shape.dim_v) &&
         turns_in_runs(problem.rotary);
}

}  // namespace heedful::gpu
