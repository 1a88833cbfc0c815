// A split-KV partial whose accumulators are stored in FP16, with a scale for each row. With few sequences, Hopper's MLA
// kernel would otherwise move about as many bytes of partials as of the cache.
//
// Of every 32 channels, a lane stores its own four pairs side by side. The combine restores the channels' order, once
// for all partials.
#pragma once

#include "cuda/tile/merge.cuh"

namespace heedful::gpu {

inline constexpr int kFp16VecChannels = 32;

// The scale maps a row's largest magnitude to 2^15, so that it and its equals are exact. At the minimum scale, FP16's
// normal numbers end where FP32's do. A smaller scale would be flushed to zero when the combine weights it.
HEEDFUL_DEVICE float partial_scale(float absmax) { return fmaxf(absmax * 0x1p-15F, 0x1p-112F); }

// Each lane stores its channels of one accumulator row, divided by `scale`.
template <int kColumns>
HEEDFUL_DEVICE void store_as_fp16(uint16_t* channels, tile::Fragment<kColumns>& acc, int row, float scale) {
  const float factor = arch::reciprocal(scale);
#pragma unroll
  for (int piece = 0; piece < kColumns / kFp16VecChannels; ++piece) {
    const auto pair = [&](int index) {
      const int first = (piece * kFp16VecChannels / tile::kQuadLanes) + (2 * index);
      return arch::pack<core::DType::kFloat16>(acc.at(row, first) * factor, acc.at(row, first + 1) * factor);
    };
    reinterpret_cast<uint4*>(channels + (piece * kFp16VecChannels))[tile::quad_lane()] = {pair(0), pair(1), pair(2),
                                                                                          pair(3)};
  }
}

template <int kFragments, int kColumns>
HEEDFUL_DEVICE float acc_absmax(tile::Fragment<kColumns> (&acc)[kFragments], int row) {
  float chains[2] = {};
#pragma unroll
  for (tile::Fragment<kColumns>& fragment : acc) {
    fragment.each_in_row(
        row, [&](float value, int column) { chains[column % 2] = fmaxf(chains[column % 2], fabsf(value)); });
  }
  return tile::quad_max(fmaxf(chains[0], chains[1]));
}

HEEDFUL_DEVICE float4 convert_vec(float2 stored) {
  const float2 low = arch::unpack<core::DType::kFloat16>(__float_as_uint(stored.x));
  const float2 high = arch::unpack<core::DType::kFloat16>(__float_as_uint(stored.y));
  return {low.x, low.y, high.x, high.y};
}

// Turns a vec in stored order into one of adjacent channels, and updates its index. Adjacent lanes hold adjacent vecs.
HEEDFUL_DEVICE void put_in_order(tile::AccVec& acc, int& vec) {
  const bool keeps_second = (vec & 2) != 0;
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    float& first = acc.values[index];
    float& second = acc.values[2 + index];
    const float received = __shfl_xor_sync(arch::kAllLanes, keeps_second ? first : second, 2);
    first = keeps_second ? received : first;
    second = keeps_second ? second : received;
  }
  vec = (vec & ~5) | ((vec & 1) << 2) | ((vec & 4) >> 2);
}

}  // namespace heedful::gpu
