// One warp's share of an item: the softmax and both GEMMs for its rows, over its keys or its channels of every tile.
#pragma once

#include "cuda/common/items.cuh"
#include "cuda/decode/shared.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_gemms.cuh"
#include "cuda/tile/warpgroup_gemms.cuh"

namespace heedful::decode {

template <Config kConfig>
class Attention {
 public:
  static constexpr int kMTiles = kConfig.m_tiles;
  static constexpr int kKeys = kConfig.subtile_keys();

  tile::Fragment<kConfig.warp_channels()> acc[kMTiles];
  core::SoftmaxState states[kMTiles][tile::kLaneRows];  // after `finish`

  HEEDFUL_DEVICE Attention(const gpu::Call& call, const Shared<kConfig>& shared, const core::WorkItem& item,
                           Roles<kConfig> roles, int warp)
      : call_(call),
        problem_(call.problem),
        shared_(shared),
        item_(item),
        roles_(roles),
        warp_(warp),
        scale_(tile::ScoreScale::of(problem_, item)) {}

  HEEDFUL_DEVICE tile::WarpRows rows_of(int m_tile) const {
    return gpu::rows_from(call_, (roles_.row_warp(warp_) * kConfig.warp_rows()) + (m_tile * kMTileRows));
  }
  HEEDFUL_DEVICE bool has_rows() const { return rows_of(0).first_row < roles_.live_rows; }

  // The queries must have arrived.
  HEEDFUL_DEVICE void take_queries(bool are_rescaled) {
    if (!has_rows()) return;
    if constexpr (kConfig.holds_queries()) {
#pragma unroll
      for (int step = 0; step < HeldQueries::kSteps; ++step) {
        tile::load_query_step<kConfig.fp8_cache>(queries_[0].steps[step], shared_.queries(roles_.row_warp(warp_)), 0,
                                                 step);
      }
    }
    if constexpr (kConfig.fp8_cache) {
      static_assert(kMTiles == 1);
#pragma unroll
      for (int row = 0; row < tile::kLaneRows; ++row) {
        row_factors_[row] = are_rescaled ? shared_.row_factors()[rows_of(0).first_row + tile::row_in_warp(row)] : 1.0F;
      }
    }
  }

  HEEDFUL_DEVICE void reset() {
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      softmax_[m_tile].reset();
      acc[m_tile].clear();
    }
  }

  // finish(scores, rows, the subtile's keys, its first column) readies a subtile's scores for the softmax.
  template <class Finish>
  HEEDFUL_DEVICE void add_tile(const core::KeyTile& keys, int stage, Finish finish) {
    if constexpr (kConfig.uses_wgmma) {
      add_by_wgmma(keys, stage, finish);
    } else if (has_rows()) {
      const int32_t held = min(keys.keys.end - keys.first_key, kConfig.tile_keys());
#pragma unroll 1
      for (int key = roles_.key_warp(warp_) * kKeys; key < held; key += roles_.key_warps() * kKeys) {
        tile::with_cache_type<kConfig.type, kConfig.fp8_cache>(
            kConfig.general() ? problem_.v.dtype : DType::kE4M3, [&]<DType kCache>() {
              add_subtile<kCache>({keys.first_key + key, keys.keys}, stage, {0, key, roles_.first_channel(warp_)},
                                  finish);
            });
      }
    }
  }

  HEEDFUL_DEVICE void finish_scores(tile::Fragment<kKeys>& scores, const tile::WarpRows& rows,
                                    const core::KeyTile& keys, bool is_inner, tile::KnownTerms known = {}) const {
    if constexpr (kConfig.fp8_cache) scores.scale_rows(row_factors_);
    if constexpr (kConfig.kind == Kind::kGeneral) {
      tile::Alibi alibi;
      alibi.load(problem_.scoring.alibi_slopes, item_, rows);
      tile::apply_score_terms(scores, scale_, alibi, problem_.scoring, rows, item_, keys, known);
      if (!is_inner) tile::hide_invisible(scores, rows, item_, keys);
    } else {
      tile::apply_factor(scores, scale_.factor);
      if (!is_inner) tile::hide_outside_window(scores, rows, item_.first_window, keys);
    }
  }

  HEEDFUL_DEVICE void finish() {
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) softmax_[m_tile].finish(states[m_tile], scale_.softmax_scale);
  }

 private:
  using Scores = tile::Fragment<kKeys>[kMTiles];
  using HeldQueries = tile::OperandA<kConfig.holds_queries() ? kConfig.dim : 16>;

  template <DType kCache, class Finish>
  HEEDFUL_DEVICE void add_subtile(const core::KeyTile& keys, int stage, tile::WarpOrigin origin, Finish finish) {
    Scores scores;
#pragma unroll
    for (auto& of_m_tile : scores) of_m_tile.clear();
    gemm_qk<kCache>(scores, stage, origin);
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      if constexpr (kConfig.channel_warps() > 1) {
        const auto buffer_of = [&](int warp) { return shared_.score_slice(warp) + (m_tile * kMTileRows * kKeys); };
        tile::reduce_score_slices<kWarps>(scores[m_tile], warp_, buffer_of, [] { __syncthreads(); });
      }
      finish(scores[m_tile], rows_of(m_tile), keys, origin.key);
      if (softmax_[m_tile].update(scores[m_tile], scale_.softmax_scale)) {
        acc[m_tile].scale_rows(softmax_[m_tile].correction);
      }
    }
    tile::gemm_pv<kCache>(acc, scores, shared_.values(stage), origin);
  }

  // The other CTA of the SM fills the tensor cores during the softmax. A warp with no rows only takes part in the
  // GEMMs.
  template <class Finish>
  HEEDFUL_DEVICE void add_by_wgmma(const core::KeyTile& keys, int stage, Finish finish) {
    const auto q = arch::SharedOperand::at(shared_.queries(0).address());
    const auto queries_of = [&](int step) {
      return q.advanced(arch::step_along_rows<typename Shared<kConfig>::Queries>(step));
    };
    tile::Fragment<kKeys> scores;
    tile::wgmma_qk<kConfig.type, kConfig.dim>(scores, queries_of, shared_.keys(stage));
    if (has_rows()) {
      finish(scores, rows_of(0), keys, 0);
      if (softmax_[0].update(scores, scale_.softmax_scale)) acc[0].scale_rows(softmax_[0].correction);
    }
    tile::OperandA<kKeys> probs;
    probs.template round_from<kConfig.type>(scores);
    tile::wgmma_pv<kConfig.type>(acc[0], probs, shared_.values(stage));
  }

  template <DType kCache>
  HEEDFUL_DEVICE void gemm_qk(Scores& scores, int stage, tile::WarpOrigin origin) {
    constexpr int kChannels = kConfig.warp_channels();
    constexpr int kUnroll = 16;
    if constexpr (kConfig.is_mla()) {
      constexpr int kRopeSlice = kConfig.fp8_cache ? 32 : 16;  // the fewest channels that a GEMM takes
      tile::gemm_qk<kConfig.type, kCache, kChannels, kUnroll>(scores, shared_.latent_queries(), shared_.values(stage),
                                                              origin);
      if (warp_ * kRopeSlice >= kConfig.key_dim()) return;
      tile::gemm_qk<kConfig.type, kCache, kRopeSlice, kUnroll>(scores, shared_.queries(0), shared_.keys(stage),
                                                               {0, origin.key, warp_ * kRopeSlice});
    } else if constexpr (kConfig.holds_queries()) {
      tile::gemm_qk<kConfig.type, kCache, kChannels, kUnroll>(scores, queries_, shared_.keys(stage), origin);
    } else {
      tile::gemm_qk<kConfig.type, kCache, kChannels, kUnroll>(scores, shared_.queries(roles_.row_warp(warp_)),
                                                              shared_.keys(stage), origin);
    }
  }

  const gpu::Call& call_;
  const core::Problem& problem_;
  const Shared<kConfig>& shared_;
  const core::WorkItem& item_;
  const Roles<kConfig> roles_;
  const int warp_;
  const tile::ScoreScale scale_;
  HeldQueries queries_[1];
  float row_factors_[tile::kLaneRows];
  tile::OnlineSoftmax softmax_[kMTiles];
};

}  // namespace heedful::decode
