// A warp's QK and PV GEMMs with mma.sync, on K and V tiles in shared memory and one or more M tiles of 16 rows.
//
// An FP8 tile goes through ldmatrix as if it held 16-bit elements, which permutes its channels within each 16. Q is
// read in the same order, and the output is put back in order when it is stored, so no byte ever moves between lanes.
#pragma once

#include <type_traits>

#include "cuda/arch/memory.cuh"
#include "cuda/arch/mma.cuh"
#include "cuda/tile/operand_a.cuh"

namespace heedful::tile {

// Where a warp's slice of a tile starts.
struct WarpOrigin {
  int row;
  int key;
  int channel;
  int lane = arch::lane();  // Where this has been through a shuffle, ptxas cannot hoist the addresses out of a loop.
};

// Loads one step of a warp's queries, with the channels in the order that gemm_qk needs for the cache.
template <bool kFp8, class Queries>
HEEDFUL_DEVICE void load_query_step(uint32_t (&words)[4], Queries& queries, int first_row, int step) {
  if constexpr (kFp8) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const int byte = ((step * 16) + (4 * quad_lane())) * 2;
      const uint2 four = *static_cast<const uint2*>(queries.at(first_row + row_in_warp(row), byte));
      words[row] = four.x;
      words[row + 2] = four.y;
    }
  } else {
    load_operand_a<DType::kFloat16, DType::kFloat16>(words, queries, first_row, step);  // BF16 loads alike
  }
}

// Adds QK over kChannels channels to each M tile's scores. The M tiles share each load of K. `queries` is a tile in
// shared memory, or an OperandA for each M tile.
template <DType kType, DType kCache, int kChannels, int kUnroll, int kMTiles, int kKeys, class Queries, class Keys>
HEEDFUL_DEVICE void gemm_qk(Fragment<kKeys> (&scores)[kMTiles], Queries& queries, const Keys& keys, WarpOrigin origin) {
  constexpr bool kFp8 = core::is_fp8(kCache);
  constexpr bool kQueriesInRegisters = std::is_array_v<Queries>;
  constexpr int kSteps = kFp8 ? 2 : 1;  // MMA steps in two chunks of a key
  constexpr int kChunkChannels = arch::kChunkBytes / core::element_bytes(kCache);
  const int lane = origin.lane;
  const int first_chunk = origin.channel / kChunkChannels;
  const uint32_t own_keys = keys.address(origin.key + (lane % 8) + (lane / 16 * 8), first_chunk + (lane / 8 % 2));
  uint32_t own_queries = 0;
  if constexpr (!kQueriesInRegisters)
    own_queries = queries.address(origin.row + (lane % 16), first_chunk + (lane / 16));
#pragma unroll(kUnroll)
  for (int chunk = 0; chunk < kChannels / kChunkChannels; chunk += 2) {
    uint32_t a[kMTiles][kSteps][4];
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      if constexpr (kQueriesInRegisters) {
        static_assert(kUnroll * 16 >= kChannels);
#pragma unroll
        for (int word = 0; word < 4 * kSteps; ++word) {
          a[m_tile][word / 4][word % 4] = queries[m_tile].steps[(chunk * kSteps / 2) + (word / 4)][word % 4];
        }
      } else if constexpr (kFp8) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          load_query_step<true>(a[m_tile][step], queries, origin.row + (m_tile * kWarpRows),
                                first_chunk + chunk + step);
        }
      } else {
        arch::ldmatrix(a[m_tile][0], Queries::moved_along(own_queries, chunk) + Queries::offset(m_tile * kWarpRows, 0));
      }
    }
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t words[4];
      arch::ldmatrix(words, Keys::moved_along(own_keys, chunk) + Keys::offset(key, 0));
#pragma unroll
      for (int index = 0; index < 2 * kSteps; ++index) {
        const int half = index / kSteps;
        uint2 b{words[2 * half], words[(2 * half) + 1]};
        if constexpr (kFp8) b = arch::convert_fp8<kCache, kType>(words[index]);
#pragma unroll
        for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
          arch::mma<kType>(scores[m_tile].values + (key / 2) + (4 * half), a[m_tile][index % kSteps], b.x, b.y);
        }
      }
    }
  }
}

// With an FP8 cache, P is rounded to FP16 whatever Q is.
template <DType kCache>
inline constexpr DType kProbsType = core::is_fp8(kCache) ? DType::kFloat16 : kCache;

// Adds PV to each M tile's accumulator.
template <DType kCache, int kMTiles, int kKeys, int kChannels, class Values>
HEEDFUL_DEVICE void gemm_pv(Fragment<kChannels> (&acc)[kMTiles], const OperandA<kKeys> (&probs)[kMTiles],
                            const Values& values, WarpOrigin origin) {
  constexpr bool kFp8 = core::is_fp8(kCache);
  constexpr DType kType = kProbsType<kCache>;
  constexpr int kChunkChannels = arch::kChunkBytes / core::element_bytes(kCache);
  const int lane = origin.lane;
  const uint32_t own = values.address(origin.key + (lane % 16), (origin.channel / kChunkChannels) + (lane / 16));
  // Multiplies 16 keys by two chunks of V's channels.
  const auto multiply = [&](int step, int chunk) {
    const auto add = [&](int channel, uint2 b) {
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        arch::mma<kType>(acc[m_tile].values + (channel / 2), probs[m_tile].steps[step], b.x, b.y);
      }
    };
    uint32_t words[4];
    arch::ldmatrix_transposed(words, Values::moved_along(own, chunk) + Values::offset(16 * step, 0));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int channel = (chunk + half) * kChunkChannels;
      const uint2 both{words[2 * half], words[(2 * half) + 1]};
      if constexpr (kFp8) {  // the even channels, then the odd
        add(channel, arch::convert_fp8<kCache, kType>(__byte_perm(both.x, both.y, 0x6420)));
        add(channel + 8, arch::convert_fp8<kCache, kType>(__byte_perm(both.x, both.y, 0x7531)));
      } else {
        add(channel, both);
      }
    }
  };
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
    for (int chunk = 0; chunk < kChannels / kChunkChannels; chunk += 2) multiply(step, chunk);
  }
}

// The same, where `scores` holds P.
template <DType kCache, int kMTiles, int kKeys, int kChannels, class Values>
HEEDFUL_DEVICE void gemm_pv(Fragment<kChannels> (&acc)[kMTiles], const Fragment<kKeys> (&scores)[kMTiles],
                            const Values& values, WarpOrigin origin) {
  OperandA<kKeys> probs[kMTiles];
#pragma unroll
  for (int m_tile = 0; m_tile < kMTiles; ++m_tile)
    probs[m_tile].template round_from<kProbsType<kCache>>(scores[m_tile]);
  gemm_pv<kCache>(acc, probs, values, origin);
}

// Warps that each take a slice of the channels add up their scores through shared memory, with one buffer per warp.
template <int kKeys>
HEEDFUL_DEVICE void store_score_slice(const Fragment<kKeys>& scores, void* buffer) {
#pragma unroll
  for (int chunk = 0; chunk < sizeof(scores) / sizeof(float4); ++chunk) {
    const float* const values = scores.values + (4 * chunk);
    static_cast<float4*>(buffer)[(chunk * arch::kWarpThreads) + arch::lane()] = {values[0], values[1], values[2],
                                                                                 values[3]};
  }
}

// Adds the slices in the same order in every warp, so that all get the same bits. `buffer_of(i)` is warp i's buffer.
template <int kWarps, int kKeys, class BufferOf>
HEEDFUL_DEVICE void sum_score_slices(Fragment<kKeys>& scores, BufferOf buffer_of) {
  constexpr int kChunks = sizeof(scores) / sizeof(float4);
  scores.clear();
#pragma unroll
  for (int index = 0; index < kWarps * kChunks; ++index) {
    const auto* const chunks = reinterpret_cast<const float4*>(buffer_of(index / kChunks));
    const float4 slice = chunks[(index % kChunks * arch::kWarpThreads) + arch::lane()];
    float* const sum = scores.values + (4 * (index % kChunks));
    sum[0] += slice.x;
    sum[1] += slice.y;
    sum[2] += slice.z;
    sum[3] += slice.w;
  }
}

// Stores this warp's slice and adds up all of them. `sync` is the warps' barrier.
template <int kWarps, int kKeys, class BufferOf, class Sync>
HEEDFUL_DEVICE void reduce_score_slices(Fragment<kKeys>& scores, int own, BufferOf buffer_of, Sync sync) {
  store_score_slice(scores, buffer_of(own));
  sync();
  sum_score_slices<kWarps>(scores, buffer_of);
}

// Calls body<the cache's type>().
template <DType kType, bool kFp8, class Body>
HEEDFUL_DEVICE void with_cache_type(DType stored, Body body) {
  if constexpr (kFp8) {
    arch::with_fp8_type(stored, body);
  } else {
    body.template operator()<kType>();
  }
}

// After gemm_pv on an FP8 cache, lane i of a quad has channels 4i to 4i + 3 of every 16. This gives it a Fragment's.
template <int kChannels>
HEEDFUL_DEVICE void restore_channel_order(Fragment<kChannels>& acc) {
  const int source = (arch::lane() & -kQuadLanes) + (quad_lane() / 2);
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
#pragma unroll
    for (int first = 0; first < Fragment<kChannels>::kPerRow; first += 4) {
      float ordered[4];
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const auto of_source = [&](int pair) {
          return __shfl_sync(arch::kAllLanes, acc.at(row, first + (index % 2 * 2) + pair), source + (index / 2 * 2));
        };
        const float low = of_source(0);
        const float high = of_source(1);
        ordered[index] = quad_lane() % 2 == 0 ? low : high;
      }
#pragma unroll
      for (int index = 0; index < 4; ++index) acc.at(row, first + index) = ordered[index];
    }
  }
}

// Writes one of this lane's rows of gemm_pv's accumulator, in channel order.
template <bool kFp8, int kChannels>
HEEDFUL_DEVICE void store_acc(float* channels, Fragment<kChannels>& acc, int row) {
#pragma unroll
  for (int index = 0; index < Fragment<kChannels>::kPerRow; index += kFp8 ? 4 : 2) {
    float* const columns = channels + Fragment<kChannels>::column(index);
    if constexpr (kFp8) {
      reinterpret_cast<float4*>(columns)[quad_lane()] = {acc.at(row, index), acc.at(row, index + 2),
                                                         acc.at(row, index + 1), acc.at(row, index + 3)};
    } else {
      reinterpret_cast<float2*>(columns)[quad_lane()] = {acc.at(row, index), acc.at(row, index + 1)};
    }
  }
}

}  // namespace heedful::tile
