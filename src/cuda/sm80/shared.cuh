// The mma.sync kernel's shared memory.
#pragma once

#include "cuda/common/partials.cuh"
#include "cuda/common/stream_k_range.cuh"
#include "cuda/sm80/config.hpp"
#include "cuda/tile/score_terms.cuh"

namespace heedful::sm80 {

using core::DType;

inline constexpr int kResultRows = kMTileRows / 2;  // the epilogue passes one of each lane's two rows at a time

template <Config kConfig>
struct Shared {
  static constexpr bool kLatent = kConfig.role == Role::kLatent;
  using Keys = arch::SwizzledTile<kConfig.tile_keys(), kConfig.key_dim() * kConfig.element_bytes()>;
  using Values = arch::SwizzledTile<kConfig.tile_keys(), kConfig.dim * kConfig.element_bytes()>;
  using QueryTile = arch::SwizzledTile<kConfig.rows(), 2 * kConfig.key_dim()>;
  using LatentQueryTile = arch::SwizzledTile<kConfig.rows(), 2 * kConfig.dim>;

  // Queries that stay in registers need no buffer of their own: they pass through V's, before its first tile.
  static constexpr size_t kLatentOffset = kConfig.holds_all_queries() ? 0 : sizeof(QueryTile);
  static constexpr size_t kStagesOffset = kLatentOffset + (kLatent ? sizeof(LatentQueryTile) : 0);
  static constexpr size_t kKeysOffset = kConfig.loads_through_registers() ? 0 : sizeof(Values);  // in a stage
  static constexpr size_t kStageBytes = kKeysOffset + sizeof(Keys);
  static_assert(!kConfig.holds_all_queries() || sizeof(QueryTile) <= sizeof(Values));

  gpu::StreamKRange range;
  gpu::RangeWalk walk;
  gpu::DecodeItem item;
  plan::SplitGroup split_group;  // set if the item is a split
  tile::ScoreScale scale;
  core::KeyRange first_window;
  // These tiles need no gather, since their rows all exist and are evenly spaced. The two pointers say where tile 0
  // would start if it were one of them.
  core::TileRange strided_tiles;
  const char* first_keys;
  const char* first_values;
  bool has_terms;  // whether inner tiles' scores need work before the softmax
  // Warps that divide the channels add up their scores here.
  alignas(16) float slices[kWarps][kConfig.channel_warps() > 1 ? kConfig.m_tiles * kMTileRows * kConfig.warp_keys : 1];
  // This comes last, since a launch leaves off the stages that it does not use.
  union {
    alignas(Values) uint8_t tiles[kStagesOffset + (kConfig.max_stages() * kStageBytes)];
    gpu::WarpResult<kConfig.warp_channels()> results[kWarps][kResultRows];  // once an item's tiles are done
  };
  static_assert(kConfig.max_stages() == 1 || sizeof(results) <= kStagesOffset + kStageBytes);

  HEEDFUL_DEVICE QueryTile& queries() { return tile_at<QueryTile>(0); }
  HEEDFUL_DEVICE LatentQueryTile& latent_queries() { return tile_at<LatentQueryTile>(kLatentOffset); }
  HEEDFUL_DEVICE Values& values(int stage) { return tile_at<Values>(kStagesOffset + (stage * kStageBytes)); }
  HEEDFUL_DEVICE Keys& keys(int stage) { return tile_at<Keys>(kStagesOffset + (stage * kStageBytes) + kKeysOffset); }

  template <class Tile>
  HEEDFUL_DEVICE Tile& tile_at(uint32_t offset) {
    return *reinterpret_cast<Tile*>(tiles + offset);
  }
};

HEEDFUL_DEVICE core::Slice all_threads() { return {static_cast<int>(threadIdx.x), kThreads}; }

// Returns whether this is the thread that counts the CTA's splits on their split groups' counters.
HEEDFUL_DEVICE bool is_counter_thread() { return threadIdx.x == kThreads - 1; }

}  // namespace heedful::sm80
