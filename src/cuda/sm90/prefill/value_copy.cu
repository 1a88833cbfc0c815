#include "cuda/arch/memory.cuh"
#include "cuda/arch/numbers.cuh"
#include "cuda/layout.hpp"
#include "cuda/runtime.hpp"
#include "cuda/sm90/prefill/value_copy.hpp"

namespace heedful::sm90::prefill {
namespace {

using core::DType;

constexpr int kThreads = 512;
constexpr int kRowThreads = 8;
constexpr int kCtaRows = kThreads / kRowThreads;
constexpr int kThreadChannels = arch::kChunkBytes;

struct Parameters {
  core::HeadTensor from;
  core::HeadTensor to;
  uint32_t heads;
  uint32_t rows;
  int32_t dim;
};

__global__ void __launch_bounds__(kThreads) copy_values_kernel(const __grid_constant__ Parameters parameters) {
  arch::pdl_launch_dependents();
  const uint32_t row = (blockIdx.x * kCtaRows) + (threadIdx.x / kRowThreads);
  const uint32_t chunk = threadIdx.x % kRowThreads;
  const auto row_of = [&](const core::HeadTensor& tensor) {
    const uint32_t token = row / parameters.heads;
    const uint32_t tokens = parameters.from.tokens;
    return static_cast<uint4*>(tensor.row(token / tokens, token % tokens, row % parameters.heads));
  };
  arch::pdl_wait();
  if (row >= parameters.rows || chunk * kThreadChannels >= parameters.dim) return;
  const uint4 fp8 = row_of(parameters.from)[chunk];
  uint4* const converted = row_of(parameters.to) + (2 * chunk);
  converted[0] = arch::convert_fp8<DType::kE4M3, DType::kFloat16>(fp8.x, fp8.y);
  converted[1] = arch::convert_fp8<DType::kE4M3, DType::kFloat16>(fp8.z, fp8.w);
}

const gpu::Kernel kKernel{reinterpret_cast<const void*>(copy_values_kernel), kThreads, 0};

int64_t rows_of(const core::Problem& problem) {
  return int64_t{problem.v.outers} * problem.v.tokens * problem.shape.kv_heads;
}

}  // namespace

size_t value_copy_bytes(const core::Problem& problem) {
  // The copy breaks even when about 1500 rows see each key, and a causal mask hides a key from half of the rows.
  constexpr int64_t kMinRows = 4096;
  const core::Batching& batching = problem.batching;
  const bool pays = !problem.rules.is_local() && int64_t{batching.max_len_q} * problem.shape.gqa_ratio() >= kMinRows;
  const bool suits = problem.q.dtype == DType::kE4M3 && gpu::can_vectorize(problem.v, problem.shape.dim_v) &&
                     problem.shape.dim_v <= kRowThreads * kThreadChannels && rows_of(problem) <= core::kMaxTokens;
  if (!suits || batching.is_cache() || !pays) return 0;
  return rows_of(problem) * problem.shape.dim_v * sizeof(uint16_t);
}

core::HeadTensor copy_values(const core::Problem& problem, void* memory, const core::Execution& execution) {
  const core::HeadTensor& v = problem.v;
  const int32_t dim = problem.shape.dim_v;
  const int64_t token_stride = int64_t{dim} * problem.shape.kv_heads;
  const core::HeadTensor copy{memory, token_stride * v.tokens, token_stride, dim, v.outers, v.tokens, DType::kFloat16};
  const auto rows = static_cast<int32_t>(rows_of(problem));
  gpu::launch(kKernel, {.ctas = static_cast<uint32_t>(core::ceil_div(rows, kCtaRows))}, execution,
              Parameters{v, copy, static_cast<uint32_t>(problem.shape.kv_heads), static_cast<uint32_t>(rows), dim});
  return copy;
}

}  // namespace heedful::sm90::prefill
