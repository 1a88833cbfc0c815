// A part whose sums are FP16, in a unit of each row's own. With few sequences, Hopper's MLA kernel would otherwise
// write and read about as many bytes of parts as of the cache.
//
// Each lane stores its own four pairs of a run of channels side by side, so it is the merge that puts them in order,
// once for all parts.
#pragma once

#include "cuda/tile/merge.cuh"

namespace heedful::gpu {

inline constexpr int kFp16VecChannels = 32;

// Makes the largest of a row's sums 2^15, so that it and its equals are exact. At the least unit, FP16's normal numbers
// end where FP32's do. A smaller one would be flushed to zero when the merge weights it.
HEEDFUL_DEVICE float partial_scale(float largest_size) { return fmaxf(largest_size * 0x1p-15F, 0x1p-112F); }

// One row of each lane.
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
  for (tile::Fragment<kColumns>& some : acc) {
    some.each_in_row(row, [&](float sum, int column) { chains[column % 2] = fmaxf(chains[column % 2], fabsf(sum)); });
  }
  return tile::quad_max(fmaxf(chains[0], chains[1]));
}

HEEDFUL_DEVICE float4 convert_vec(float2 stored) {
  const float2 low = arch::unpack<core::DType::kFloat16>(__float_as_uint(stored.x));
  const float2 high = arch::unpack<core::DType::kFloat16>(__float_as_uint(stored.y));
  return {low.x, low.y, high.x, high.y};
}

// From a group as it is stored to one of adjacent channels. Neighbouring lanes have neighbouring groups.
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
