// The slim MLA kernel's latent queries, which go from global memory straight into the QK warps' registers.
#pragma once

#include "cuda/common/queries.cuh"

namespace heedful::sm90::slim_mla {

// A warp's kChannels of the latent queries. Loading and arranging are separate, so that other work hides the latency.
template <int kChannels, bool kStacks>
class LatentQueries {
 public:
  HEEDFUL_DEVICE LatentQueries(const gpu::Call& call, const core::WorkItem& item, int first_channel) {
    const core::Problem& problem = call.problem;
    const int own_channel = first_channel + (tile::quad_lane() * kChunkChannels);
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      const tile::Row at = gpu::rows_from(call, 0).of_lane(item, row);
      const core::CachePlace place = gpu::query_place<kStacks>(call, item, at);
      const auto* const own =
          static_cast<const uint16_t*>(problem.q_latent.row(place.outer, place.token, at.head)) + own_channel;
#pragma unroll
      for (int lane_chunk = 0; lane_chunk < kLaneChunks; ++lane_chunk) {
        const bool exists = at.live && own_channel + (lane_chunk * kQuadChannels) < problem.shape.dim_v;
        chunks_[row][lane_chunk] =
            exists ? *reinterpret_cast<const uint4*>(own + (lane_chunk * kQuadChannels)) : uint4{};
      }
    }
  }

  // Fills an mma A operand with the channels from `first` on, counted within the warp's.
  template <int kColumns>
  HEEDFUL_DEVICE void arrange(tile::OperandA<kColumns>& operand, int first) const {
#pragma unroll
    for (int index = 0; index < tile::kLaneRows * kColumns / kQuadChannels; ++index) {
      const int row = index % tile::kLaneRows;
      const int lane_chunk = index / tile::kLaneRows;
      const uint4 chunk = chunks_[row][(first / kQuadChannels) + lane_chunk];
      uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
      tile::transpose_in_quad(pairs);
#pragma unroll
      for (int pair = 0; pair < tile::kQuadLanes; ++pair) {
        operand.steps[(2 * lane_chunk) + (pair / 2)][row + (2 * (pair % 2))] = pairs[pair];
      }
    }
  }

 private:
  static constexpr int kChunkChannels = arch::kChunkBytes / 2;
  static constexpr int kQuadChannels = tile::kQuadLanes * kChunkChannels;
  static constexpr int kLaneChunks = kChannels / kQuadChannels;

  uint4 chunks_[tile::kLaneRows][kLaneChunks];
};

}  // namespace heedful::sm90::slim_mla
