// The mma.sync kernel's shared memory.
#pragma once

#include "cuda/common/parts.cuh"
#include "cuda/common/stretch.cuh"
#include "cuda/sm80/config.hpp"
#include "cuda/tile/score_terms.cuh"

namespace heedful::sm80 {

using core::DType;

inline constexpr int kResultRows = kSlabRows / 2;  // one of each lane's two

template <Config kConfig>
struct Shared {
  static constexpr bool kLatent = kConfig.role == Role::kLatent;
  // K loads while V is used, and V while K is. In MLA both products use the latents, so it takes two tiles in turn.
  static constexpr int kStages = kLatent ? 2 : 1;
  using Keys = arch::SwizzledTile<kConfig.tile_keys(), kConfig.key_dim() * kConfig.element_bytes()>;
  using Values = arch::SwizzledTile<kConfig.tile_keys(), kConfig.dim * kConfig.element_bytes()>;
  using Queries = arch::SwizzledTile<kConfig.rows(), 2 * kConfig.key_dim()>;
  using LatentQueries = arch::SwizzledTile<kConfig.rows(), 2 * kConfig.dim>;

  struct Inputs {
    Queries q;
    [[no_unique_address]] arch::Tiles<LatentQueries, kLatent ? 1 : 0> q_latent;
    Keys k[kStages];
    Values v[kStages];
  };

  union {
    Inputs inputs;
    gpu::WarpResult<kConfig.warp_channels()> results[kWarps][kResultRows];  // once an item's tiles are done
  };
  alignas(16) float shares[kWarps][kConfig.channel_warps() > 1 ? kSlabRows * kConfig.warp_keys : 1];
  gpu::Stretch stretch;
  gpu::StretchWalk walk;
  gpu::DecodeItem item;
  int32_t slot;  // of the item's part
  tile::ScoreScale scale;
  core::KeyRange first_window;  // core::sliding_window of the first query
  // Without pages, where tile 0 would start if it were an inner one.
  const char* first_keys;
  const char* first_values;
  bool has_terms;  // whether inner tiles need more than the softmax
};

HEEDFUL_DEVICE core::Share all_threads() { return {static_cast<int>(threadIdx.x), kThreads}; }

}  // namespace heedful::sm80
