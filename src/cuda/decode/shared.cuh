// The decode kernel's shared memory. A launch gives it room for only the rows and stages that it uses.
#pragma once

#include "core/softmax_state.hpp"
#include "cuda/arch/memory.cuh"
#include "cuda/decode/config.hpp"

namespace heedful::decode {

using core::DType;

template <Config kConfig>
class Shared {
 public:
  using Keys = arch::SwizzledTile<kConfig.tile_keys(), kConfig.key_dim() * kConfig.element_bytes()>;
  using Values = arch::SwizzledTile<kConfig.tile_keys(), kConfig.dim * kConfig.element_bytes()>;
  // Each holds one warp's rows, or for wgmma all.
  using Queries = arch::SwizzledTile<kConfig.query_tile_rows(), 2 * kConfig.key_dim()>;
  using LatentQueries = arch::SwizzledTile<kConfig.warp_rows(), 2 * kConfig.dim>;

  // Warps that divide a tile's keys merge their results through shared memory, so many rows at a time.
  static constexpr int kResultRows = kConfig.dim <= 128 ? kMTileRows : kMTileRows / 2;
  struct Result {
    core::SoftmaxState state;
    alignas(16) float acc[kConfig.warp_channels()];
  };
  using Results = Result[kWarps][kResultRows];
  static_assert(kConfig.channel_warps() > 1 || sizeof(Results) <= kConfig.query_bytes(1) + kConfig.stage_bytes());

  HEEDFUL_DEVICE explicit Shared(const Parameters& parameters)
      : bytes_(&arch::dynamic_shared<uint8_t>()), stages_(bytes_ + kConfig.fixed_bytes() + parameters.query_bytes) {}

  // These undo the scaling of BF16 queries into FP16's range.
  HEEDFUL_DEVICE float* row_factors() const { return reinterpret_cast<float*>(bytes_); }
  // The sparse kernel keeps a byte for each key of a stage. TrimmingLoader borrows that room.
  HEEDFUL_DEVICE uint8_t* key_notes(int stage) const {
    static_assert(kConfig.max_rows() * sizeof(float) <= kNotesOffset && kConfig.notes_end() <= kHeaderBytes);
    return bytes_ + kNotesOffset + (stage * kConfig.tile_keys());
  }
  // A warp's scores over its channels.
  HEEDFUL_DEVICE float* score_slice(int warp) const {
    return reinterpret_cast<float*>(bytes_ + kHeaderBytes) + (warp * kConfig.warp_rows() * kConfig.subtile_keys());
  }
  HEEDFUL_DEVICE Queries& queries(int row_warp) const {
    return reinterpret_cast<Queries*>(bytes_ + kConfig.fixed_bytes())[row_warp];
  }
  HEEDFUL_DEVICE LatentQueries& latent_queries() const { return reinterpret_cast<LatentQueries&>(queries(1)); }
  HEEDFUL_DEVICE Values& values(int stage) const {
    return *reinterpret_cast<Values*>(stages_ + (stage * kConfig.stage_bytes()));
  }
  HEEDFUL_DEVICE Keys& keys(int stage) const { return *reinterpret_cast<Keys*>(&values(stage) + 1); }
  HEEDFUL_DEVICE Results& results() const { return reinterpret_cast<Results&>(queries(0)); }

 private:
  uint8_t* const bytes_;
  uint8_t* const stages_;
};

// How the warps divide an item: its rows first, and then each tile's keys.
template <Config kConfig>
struct Roles {
  int live_rows;
  int log_row_warps;

  static HEEDFUL_DEVICE Roles of(int live_rows) {
    if (kConfig.uses_wgmma) return {live_rows, 2};
    return {live_rows, kConfig.channel_warps() > 1 ? 0 : 32 - __clz((live_rows - 1) / kMTileRows)};
  }

  HEEDFUL_DEVICE int key_warps() const { return kWarps / kConfig.channel_warps() >> log_row_warps; }
  HEEDFUL_DEVICE int row_warp(int warp) const { return warp & ((1 << log_row_warps) - 1); }
  HEEDFUL_DEVICE int key_warp(int warp) const { return warp / kConfig.channel_warps() >> log_row_warps; }
  static HEEDFUL_DEVICE int first_channel(int warp) { return warp % kConfig.channel_warps() * kConfig.warp_channels(); }
};

}  // namespace heedful::decode
