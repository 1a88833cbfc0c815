// One warp's share of an item: QK, the softmax and PV for its rows, and their store.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/sm80/shared.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/segment_totals.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_gemms.cuh"

namespace heedful::sm80 {

template <Config kConfig>
class Attention {
 public:
  using TileScores = tile::Fragment<kConfig.tile_keys>;
  using Scores = TileScores[kConfig.m_tiles];

  HEEDFUL_DEVICE Attention(const Parameters& parameters, Shared<kConfig>& shared, int warp)
      : parameters_(parameters),
        call_(parameters.call),
        problem_(call_.problem),
        shared_(shared),
        item_(shared.item),
        first_row_(warp * kMTiles * kMTileRows) {}

  // Calls body(index) for each tile. Each segment starts a fresh softmax and accumulator, and is merged into the totals
  // (plan/segments.hpp).
  template <class Body>
  HEEDFUL_DEVICE void run_mainloop(const int& tiles, Body body) {
    constexpr int kSegmentTiles = tile::kSegmentKeys / kConfig.tile_keys;
    tile::SegmentTotals<kConfig.dim / 2> totals[kMTiles];
    int index = 0;
    do {
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        softmax_[m_tile].reset();
        acc_[m_tile].clear();
      }
      // On Blackwell the widest tiles leave no register for the segment's end.
#pragma unroll 1
      while (index < tiles) {
        body(index);
        if (++index % kSegmentTiles == 0) break;
      }
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        softmax_[m_tile].finish(states_[m_tile], item_.scale.softmax_scale);
        if (tiles > kSegmentTiles) totals[m_tile].add(states_[m_tile], acc_[m_tile].values, index == kSegmentTiles);
      }
    } while (index < tiles);
  }

  HEEDFUL_DEVICE void hold_queries() {
#pragma unroll
    for (int index = 0; index < kMTiles * HeldQueries::kSteps; ++index) {
      const int m_tile = index / HeldQueries::kSteps;
      const int step = index % HeldQueries::kSteps;
      tile::load_query_step<false>(queries_[m_tile].steps[step], shared_.queries(), first_row_ + (m_tile * kMTileRows),
                                   step);
    }
  }

  HEEDFUL_DEVICE void gemm_qk(Scores& scores) {
    constexpr int kUnroll = kConfig.fp8_cache ? 1 : 16;
#pragma unroll
    for (TileScores& m_tile : scores) m_tile.clear();
    with_cache_type([&]<DType kCache>() {
      if constexpr (kConfig.held > 0) {
        tile::gemm_qk<kConfig.type, kCache, kConfig.held, kUnroll>(scores, queries_, shared_.keys(),
                                                                   {first_row_, 0, 0});
      }
      tile::gemm_qk<kConfig.type, kCache, kConfig.dim - kConfig.held, kUnroll>(
          scores, shared_.queries(), shared_.keys(), {first_row_, 0, kConfig.held});
    });
  }

  HEEDFUL_DEVICE void softmax_and_pv(Scores& scores, int index) {
    const bool is_inner = item_.work.inner.contains(index);
    if (item_.has_terms || !is_inner) {
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        finish_scores(scores[m_tile], rows_of(m_tile), item_.work.tiles.at(index, kConfig.tile_keys), is_inner);
      }
    }
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      if (softmax_[m_tile].update(scores[m_tile], item_.scale.softmax_scale))
        acc_[m_tile].scale_rows(softmax_[m_tile].correction);
    }
    with_cache_type([&]<DType kCache>() { tile::gemm_pv<kCache>(acc_, scores, shared_.values(), {first_row_, 0, 0}); });
  }

  HEEDFUL_DEVICE void store() {
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      // The row goes through a shuffle, or ptxas would keep all that derives from it in registers through the main
      // loop.
      const tile::WarpRows rows = gpu::rows_from(call_, arch::uniform(rows_of(m_tile).first_row));
      if (rows.first_row >= gpu::count_live_rows(item_.work, call_.packing())) return;
      if constexpr (kConfig.fp8_cache) tile::restore_channel_order(acc_[m_tile]);
      gpu::store_rows<kConfig.general, false>(acc_[m_tile], states_[m_tile], call_, item_.work, rows, 0);
    }
  }

 private:
  static constexpr int kMTiles = kConfig.m_tiles;
  using HeldQueries = tile::OperandA<core::max(kConfig.held, 16)>;

  template <class Body>
  HEEDFUL_DEVICE void with_cache_type(Body body) const {
    tile::with_cache_type<kConfig.type, kConfig.fp8_cache>(problem_.v.dtype, body);
  }

  HEEDFUL_DEVICE tile::WarpRows rows_of(int m_tile) const {
    return gpu::rows_from(call_, first_row_ + (m_tile * kMTileRows));
  }

  HEEDFUL_DEVICE void finish_scores(TileScores& scores, const tile::WarpRows& rows, const core::KeyTile& keys,
                                    bool is_inner) const {
    if constexpr (kConfig.general) {
      tile::Alibi alibi;
      alibi.load(problem_.scoring.alibi_slopes, item_.work, rows);
      if constexpr (kConfig.sparse) {
        const auto visited = gpu::VisitedTiles::of(parameters_, shared_.item);
        const gpu::Square square = visited.square_of(keys);
        tile::apply_score_terms(scores, item_.scale, alibi, problem_.scoring, rows, item_.work,
                                visited.place(keys, square), visited.uniform_bias(square));
      } else {
        tile::apply_score_terms(scores, item_.scale, alibi, problem_.scoring, rows, item_.work, keys);
      }
      if (is_inner) return;
    } else {
      tile::apply_factor(scores, item_.scale.factor);
    }
    if constexpr (kConfig.sparse) {
      // The row goes through a shuffle, as in `store`.
      const tile::WarpRows own = gpu::rows_from(call_, arch::uniform(rows.first_row));
      gpu::VisitedTiles::of(parameters_, shared_.item).template hide<kConfig.general>(scores, own, item_.work, keys);
    } else if constexpr (kConfig.general) {
      tile::hide_invisible(scores, rows, item_.work, keys);
    } else {
      tile::hide_outside_window(scores, rows, item_.work.first_window, keys);
    }
  }

  const Parameters& parameters_;
  const gpu::Call& call_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  const Item& item_;
  const int first_row_;
  HeldQueries queries_[kMTiles];
  tile::OnlineSoftmax softmax_[kMTiles];
  core::SoftmaxState states_[kMTiles][tile::kLaneRows];  // set by the mainloop
  tile::Fragment<kConfig.dim> acc_[kMTiles];
};

}  // namespace heedful::sm80
