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

// Reads the LSEs before it writes one, and likewise each run of channels, so the result may be one of the inputs.
void merge_row(const Kernels& kernels, const core::MergeProblem& problem, int32_t outer, int32_t token, int32_t head) {
  const auto lse_of = [&](const core::AttentionState& input) {
    float lse = 0;
    std::memcpy(&lse, input.lse.row(outer, token, head), sizeof lse);
    return core::mergeable_lse(lse);
  };
  const auto channels_of = [&](const core::HeadTensor& out, int64_t first) {
    return static_cast<std::byte*>(out.row(outer, token, head)) + (first * core::element_bytes(out.dtype));
  };
  core::SoftmaxState state;
  for (const core::AttentionState& input : problem.states) state.row_max = std::max(state.row_max, lse_of(input));
  for (const core::AttentionState& input : problem.states) {
    state.row_sum += core::relative_weight(lse_of(input), state.row_max);
  }
  const core::RowResult result = core::finish_row(state, -core::kInfinity);

  alignas(kLineBytes) std::array<float, kMaxDim> values;
  alignas(kLineBytes) std::array<float, kMaxDim> acc;
  for (int64_t first = 0; first < problem.dim; first += kMaxDim) {
    const auto count = static_cast<int>(std::min<int64_t>(kMaxDim, problem.dim - first));
    std::fill_n(acc.begin(), core::round_up(count, kLineFloats), 0.0F);
    for (const core::AttentionState& input : problem.states) {
      if (lse_of(input) == -core::kInfinity) continue;
      const float weight = core::relative_weight(lse_of(input), state.row_max) * result.factor;
      kernels.load_floats(channels_of(input.out, first), input.out.dtype, 1, count, values.data());
#pragma omp simd
      for (int channel = 0; channel < count; ++channel) acc[channel] += values[channel] * weight;
    }
    kernels.store_floats(acc.data(), 1.0F, count, channels_of(problem.result.out, first), problem.result.out.dtype);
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
