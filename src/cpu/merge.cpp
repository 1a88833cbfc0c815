// Merges finished attention results over disjoint keys.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "core/softmax_state.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace heedful::cpu {
namespace {

// Reads the LSEs before it writes one, and likewise each run of channels, so the result may be one of the parts.
void merge_row(const Kernels& kernels, const core::MergeProblem& problem, int32_t outer, int32_t token, int32_t head) {
  const auto lse_of = [&](const core::AttentionState& part) {
    float lse = 0;
    std::memcpy(&lse, part.lse.row(outer, token, head), sizeof lse);
    return core::mergeable_lse(lse);
  };
  const auto channels_of = [&](const core::HeadTensor& out, int64_t first) {
    return static_cast<std::byte*>(out.row(outer, token, head)) + (first * core::element_bytes(out.dtype));
  };
  core::SoftmaxState state;
  for (const core::AttentionState& part : problem.states) state.row_max = std::max(state.row_max, lse_of(part));
  for (const core::AttentionState& part : problem.states) {
    state.row_sum += core::relative_weight(lse_of(part), state.row_max);
  }
  const core::RowResult result = core::finish_row(state, -core::kInfinity);

  alignas(kLineBytes) std::array<float, kMaxDim> values;
  alignas(kLineBytes) std::array<float, kMaxDim> sums;
  for (int64_t first = 0; first < problem.dim; first += kMaxDim) {
    const auto count = static_cast<int>(std::min<int64_t>(kMaxDim, problem.dim - first));
    std::fill_n(sums.begin(), core::round_up(count, kLineFloats), 0.0F);
    for (const core::AttentionState& part : problem.states) {
      if (lse_of(part) == -core::kInfinity) continue;
      const float weight = core::relative_weight(lse_of(part), state.row_max) * result.factor;
      kernels.load_floats(channels_of(part.out, first), part.out.dtype, 1, count, values.data());
#pragma omp simd
      for (int channel = 0; channel < count; ++channel) sums[channel] += values[channel] * weight;
    }
    kernels.store_floats(sums.data(), 1.0F, count, channels_of(problem.result.out, first), problem.result.out.dtype);
  }
  if (problem.result.lse) std::memcpy(problem.result.lse.row(outer, token, head), &result.lse, sizeof result.lse);
}

}  // namespace

void merge_states(const Kernels& kernels, const core::MergeProblem& problem) {
  const double token_cost = kElementCost * problem.heads * problem.dim * static_cast<double>(problem.states.size());
  run_tokens(problem.result.out, token_cost, [&](int32_t outer, int32_t token) {
    for (int32_t head = 0; head < problem.heads; ++head) merge_row(kernels, problem, outer, token, head);
  });
}

}  // namespace heedful::cpu
