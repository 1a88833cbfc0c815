// The kernel of merge_states. A warp takes a row, and writes only channels that it has read from every state, so the
// result may alias a state.
#include <algorithm>

#include "core/error.hpp"
#include "cuda/common/operations.hpp"
#include "cuda/runtime.hpp"
#include "cuda/tile/merge.cuh"

namespace heedful::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kMergedChannels = 4;  // by each thread at a time
// The states travel as kernel parameters, which hold 32 KB. Fewer bytes launch faster, so there are two capacities.
constexpr size_t kFewStates = 8;
constexpr size_t kMaxStates = 256;

template <size_t kCapacity>
struct Parameters {
  core::AttentionState result;
  int32_t heads;
  int32_t dim;
  int32_t count;
  bool vectorized;
  core::AttentionState states[kCapacity];
};

template <int kVec, size_t kCapacity>
HEEDFUL_DEVICE void merge_row(const Parameters<kCapacity>& parameters, core::CachePlace place, int32_t head) {
  const auto lse_of = [&](const core::AttentionState& state) {
    return static_cast<float*>(state.lse.row(place.outer, place.token, head));
  };
  float lse = 0.0F;
  for (int channel = arch::lane() * kVec; channel < parameters.dim; channel += arch::kWarpThreads * kVec) {
    tile::MergedVec<kVec> merged;
    for (int index = 0; index < parameters.count; ++index) {
      const core::AttentionState& state = parameters.states[index];
      float values[kVec];
      tile::load_vec<kVec>(values, tile::RowChannels(state.out, place, head)(channel), state.out.dtype);
      const float state_lse = core::mergeable_lse(*lse_of(state));
      if (state_lse != -core::kInfinity) merged.add({state_lse, 1.0F}, values);
    }
    const core::RowResult result = core::finish_row(merged.state, -core::kInfinity);
#pragma unroll
    for (int index = 0; index < kVec; ++index) merged.acc[index] *= result.factor;
    const core::HeadTensor& out = parameters.result.out;
    tile::store_vec<kVec>(tile::RowChannels(out, place, head)(channel), out.dtype, merged.acc);
    lse = result.lse;
  }
  __syncwarp();
  if (arch::lane() == 0 && parameters.result.lse) *lse_of(parameters.result) = lse;
}

template <size_t kCapacity>
__global__ void __launch_bounds__(kWarps* arch::kWarpThreads)
    merge_states_kernel(const __grid_constant__ Parameters<kCapacity> parameters) {
  const core::HeadTensor& out = parameters.result.out;
  arch::pdl_launch_dependents();
  arch::pdl_wait();
  const int64_t rows = int64_t{out.outers} * out.tokens * parameters.heads;
  for (int64_t row = (int64_t{blockIdx.x} * kWarps) + arch::warp(); row < rows; row += int64_t{gridDim.x} * kWarps) {
    const auto token = static_cast<int32_t>(row / parameters.heads);
    const core::CachePlace place{token / out.tokens, token % out.tokens};
    const auto head = static_cast<int32_t>(row % parameters.heads);
    if (parameters.vectorized) {
      merge_row<kMergedChannels>(parameters, place, head);
    } else {
      merge_row<1>(parameters, place, head);
    }
  }
}

template <size_t kCapacity>
void launch_merge(const core::MergeProblem& problem, const core::Execution& execution) {
  static const Kernel kernel{reinterpret_cast<const void*>(merge_states_kernel<kCapacity>), kWarps * arch::kWarpThreads,
                             0};
  constexpr int64_t kMaxCtas = 1 << 16;
  const core::HeadTensor& out = problem.result.out;
  const int64_t rows = int64_t{out.outers} * out.tokens * problem.heads;
  if (rows == 0) return;

  const auto is_aligned = [](const core::AttentionState& state) { return has_aligned_rows(state.out); };
  const bool vectorized = problem.dim % kMergedChannels == 0 && is_aligned(problem.result) &&
                          std::ranges::all_of(problem.states, is_aligned);
  Parameters<kCapacity> parameters{
      problem.result, problem.heads, problem.dim, static_cast<int32_t>(problem.states.size()), vectorized, {}};
  std::ranges::copy(problem.states, parameters.states);
  launch(kernel, {static_cast<uint32_t>(std::min(core::ceil_div<int64_t>(rows, kWarps), kMaxCtas))}, execution,
         parameters);
}

}  // namespace

void merge_states(const core::MergeProblem& problem, const core::Execution& execution) {
  if (problem.states.size() > kMaxStates) {
    core::fail(HEEDFUL_UNSUPPORTED, "outs: got ", problem.states.size(), " states; a GPU merges at most ", kMaxStates,
               " in one call");
  }
  if (problem.states.size() <= kFewStates) return launch_merge<kFewStates>(problem, execution);
  launch_merge<kMaxStates>(problem, execution);
}

}  // namespace heedful::gpu
