// Quantises new tokens into a cache of records. A warp takes a token, and a lane 16 channels of its latent.
#include "core/records.hpp"
#include "cuda/common/append_places.cuh"
#include "cuda/common/operations.hpp"

namespace heedful::gpu {
namespace {

using core::DType;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * arch::kWarpThreads;
constexpr int kLaneChannels = core::kRecordLatent / arch::kWarpThreads;

struct Parameters {
  bool vectorized;
  core::HeadTensor rope_keys;  // the records' BF16 channels
  core::Fault* errors;
  core::AppendProblem problem;
};

HEEDFUL_DEVICE void write_latent(const Parameters& parameters, const TokenMove& token) {
  const core::AppendProblem& problem = parameters.problem;
  const auto format = core::RecordFormat::of(problem.v.dtype);
  const int channel = arch::lane() * kLaneChannels;
  const tile::RowChannels source(problem.v_new, token.source, 0);
  float values[kLaneChannels];
  tile::with_vec_length(parameters.vectorized, [&]<int kVec>() {
    arch::with_16_or_32_bit_type(source.type, [&]<DType kType>() {
#pragma unroll
      for (int first = 0; first < kLaneChannels; first += kVec)
        tile::load_vec<kVec>(values + first, source(channel + first), kType);
    });
  });
  float largest = 0.0F;
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  for (int distance = 1; distance < format.block_channels / kLaneChannels; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(arch::kAllLanes, largest, distance));
  }

  const core::Record record(problem.v, token.destination);
  const bool is_fp8 = channel < format.fp8_channels;
  const float scale = core::record_scale(largest);
  if (is_fp8) {
    if (channel % format.block_channels == 0) record.set_scale(channel / format.block_channels, scale);
#pragma unroll
    for (float& value : values) value = __fdiv_rn(value, scale);
    tile::store_vec<kLaneChannels>(record.fp8() + channel, DType::kE4M3, values);
  } else {
    if (channel == format.fp8_channels) record.scales()[format.blocks()] = {};  // the pad
    tile::store_vec<kLaneChannels>(record.bf16() + (2 * (channel - format.fp8_channels)), DType::kBFloat16, values);
  }
}

__global__ void __launch_bounds__(kThreads) append_records_kernel(const __grid_constant__ Parameters parameters) {
  const core::AppendProblem& problem = parameters.problem;
  // The wait comes first, so that the next kernel may read anything but the cache without a PDL wait of its own.
  arch::pdl_wait();
  arch::pdl_launch_dependents();
  if (!problem.slots && has_bad_offsets(problem.batching, parameters.errors)) return;
  const uint32_t index = (blockIdx.x * kWarps) + arch::warp();
  const auto row_tokens = static_cast<uint32_t>(problem.v_new.tokens);
  const core::CachePlace source{static_cast<int32_t>(index / row_tokens), static_cast<int32_t>(index % row_tokens)};
  if (source.outer >= problem.v_new.outers) return;
  const TokenMove token = place_new_token(problem, source, parameters.errors);
  if (!__all_sync(arch::kAllLanes, token.exists)) return;
  write_latent(parameters, token);
  const HeadMove rope{.from = problem.k_new,
                      .to = parameters.rope_keys,
                      .heads = 1,
                      .dim = problem.shape.dim,
                      .rotary = problem.rotary,
                      .rotates = true,
                      .vectorized = parameters.vectorized};
  rope.run(token, {arch::lane(), arch::kWarpThreads}, [](auto&, int32_t) { return true; });
}

const Kernel kKernel{reinterpret_cast<const void*>(append_records_kernel), kThreads, 0};

}  // namespace

bool append_records(const core::AppendProblem& problem, const core::Execution& execution) {
  const int64_t tokens = int64_t{problem.v_new.outers} * problem.v_new.tokens;
  if (tokens == 0) return false;
  core::HeadTensor rope_keys = problem.k;
  rope_keys.data = core::Record(problem.k, {}).bf16();
  rope_keys.outer_stride /= 2;
  rope_keys.token_stride /= 2;
  rope_keys.dtype = DType::kBFloat16;
  launch(kKernel, {static_cast<uint32_t>(core::ceil_div<int64_t>(tokens, kWarps))}, execution,
         Parameters{can_vectorize_append(problem), rope_keys, execution.errors, problem});
  return true;
}

}  // namespace heedful::gpu
