// A warp's two products with mma.sync, from tiles in shared memory: 16 rows of Q by K, and their weights by V.
//
// An FP8 tile goes through ldmatrix as if it held 16-bit elements, which permutes its channels within each 16. Q is
// read in the same order, and the output is put back in order when it is stored, so no byte ever moves between lanes.
#pragma once

#include "cuda/arch/memory.cuh"
#include "cuda/arch/mma.cuh"
#include "cuda/tile/fragment.cuh"

namespace heedful::tile {

// The two 8 x 8 halves of a right operand, from four FP8 numbers.
template <DType kCache, DType kType>
HEEDFUL_DEVICE void mma_fp8(float* sums, const uint32_t (&left)[4], uint32_t four) {
  const uint2 right = arch::widen_fp8<kCache, kType>(four);
  arch::mma<kType>(sums, left, right.x, right.y);
}

// Over kChannels channels from `first_channel` on.
template <DType kType, DType kCache, int kChannels, int kKeys, class Queries, class Keys>
HEEDFUL_DEVICE void multiply_keys(Fragment<kKeys>& scores, Queries& queries, int first_row, const Keys& keys,
                                  int first_channel) {
  constexpr bool kFp8 = core::is_fp8(kCache);
  constexpr int kChunkChannels = arch::kChunkBytes / core::element_bytes(kCache);
  const int lane = arch::lane();
  scores.clear();
  // Warps run this out of step, so it has to fit the instruction cache.
#pragma unroll(kFp8 ? 1 : 4)
  for (int offset = 0; offset < kChannels / kChunkChannels; offset += 2) {
    const int chunk = (first_channel / kChunkChannels) + offset;
    uint32_t left[kFp8 ? 2 : 1][4];
    if constexpr (kFp8) {
#pragma unroll
      for (int index = 0; index < 2 * kLaneRows; ++index) {
        const int step = index / kLaneRows;
        const int row = index % kLaneRows;
        const int byte = (((chunk + step) * 16) + (4 * quad_lane())) * 2;
        const uint2 four = *static_cast<const uint2*>(queries.at(first_row + row_in_warp(row), byte));
        left[step][row] = four.x;
        left[step][row + 2] = four.y;
      }
    } else {
      arch::load_matrices(left[0], queries.address(first_row + (lane % 16), chunk + (lane / 16)));
    }
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t right[4];
      arch::load_matrices(right, keys.address(key + (lane % 8) + (lane / 16 * 8), chunk + (lane / 8 % 2)));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* const sums = scores.values + (key / 2) + (4 * half);
        if constexpr (kFp8) {
          mma_fp8<kCache, kType>(sums, left[0], right[2 * half]);
          mma_fp8<kCache, kType>(sums, left[1], right[(2 * half) + 1]);
        } else {
          arch::mma<kType>(sums, left[0], right[2 * half], right[(2 * half) + 1]);
        }
      }
    }
  }
}

// Adds to `out` the channels from `first_channel` on. With an FP8 cache the weights are FP16, whatever Q is.
template <DType kCache, int kKeys, int kChannels, class Values>
HEEDFUL_DEVICE void multiply_values(Fragment<kChannels>& out, const Fragment<kKeys>& scores, const Values& values,
                                    int first_channel) {
  constexpr bool kFp8 = core::is_fp8(kCache);
  constexpr DType kType = kFp8 ? DType::kFloat16 : kCache;
  constexpr int kChunkChannels = arch::kChunkBytes / core::element_bytes(kCache);
  const int lane = arch::lane();
  LeftOperand<kKeys> weights;
  weights.template round_from<kType>(scores);
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
    for (int chunk = 0; chunk < kChannels / kChunkChannels; chunk += 2) {
      uint32_t right[4];
      arch::load_matrices_transposed(
          right, values.address((16 * step) + (lane % 16), (first_channel / kChunkChannels) + chunk + (lane / 16)));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* const sums = out.values + ((chunk + half) * kChunkChannels / 2);
        const uint32_t low = right[2 * half];
        const uint32_t high = right[(2 * half) + 1];
        if constexpr (kFp8) {  // the even channels, then the odd
          mma_fp8<kCache, kType>(sums, weights.steps[step], __byte_perm(low, high, 0x6420));
          mma_fp8<kCache, kType>(sums + 4, weights.steps[step], __byte_perm(low, high, 0x7531));
        } else {
          arch::mma<kType>(sums, weights.steps[step], low, high);
        }
      }
    }
  }
}

// Writes one of this lane's rows of multiply_values' sums, in channel order.
template <bool kFp8, int kChannels>
HEEDFUL_DEVICE void store_sums(float* channels, Fragment<kChannels>& out, int row) {
#pragma unroll
  for (int index = 0; index < Fragment<kChannels>::kPerRow; index += kFp8 ? 4 : 2) {
    float* const block = channels + Fragment<kChannels>::column(index);
    if constexpr (kFp8) {
      reinterpret_cast<float4*>(block)[quad_lane()] = {out.at(row, index), out.at(row, index + 2),
                                                       out.at(row, index + 1), out.at(row, index + 3)};
    } else {
      reinterpret_cast<float2*>(block)[quad_lane()] = {out.at(row, index), out.at(row, index + 1)};
    }
  }
}

}  // namespace heedful::tile
