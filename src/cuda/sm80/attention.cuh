// One warp's share of an item: QK, the softmax and PV for its rows, and their store.
#pragma once

#include "cuda/sm80/warp_rows.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/segment_totals.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_gemms.cuh"

namespace heedful::sm80 {

template <Config kConfig>
class Attention {
 public:
  HEEDFUL_DEVICE Attention(const Parameters& parameters, Shared<kConfig>& shared)
      : parameters_(parameters), call_(parameters.call), problem_(call_.problem), shared_(shared), item_(shared.item) {}

  // Calls body<keys>(index) for each tile. Each segment starts a fresh softmax and accumulator, and is merged into the
  // totals (plan/segments.hpp).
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
      while (index < (kHalves ? item_.whole_tiles : tiles)) {
        body.template operator()<kConfig.tile_keys>(index);
        if (++index % kSegmentTiles == 0) break;
      }
      if constexpr (kHalves) {
        if (index < tiles && tiles <= kSegmentTiles) body.template operator()<kConfig.tile_keys / 2>(index++);
      }
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        softmax_[m_tile].finish(states_[m_tile], item_.scale.softmax_scale);
        if (tiles > kSegmentTiles) totals[m_tile].add(states_[m_tile], acc_[m_tile].values, index == kSegmentTiles);
      }
    } while (index < tiles);
  }

  HEEDFUL_DEVICE void hold_queries() {
    const int first_row = fresh_origin().row;
#pragma unroll
    for (int index = 0; index < kMTiles * HeldQueries::kSteps; ++index) {
      const int m_tile = index / HeldQueries::kSteps;
      const int step = index % HeldQueries::kSteps;
      tile::load_query_step<false>(queries_[m_tile].steps[step], shared_.queries(), first_row + (m_tile * kMTileRows),
                                   step);
    }
  }

  template <int kKeys>
  HEEDFUL_DEVICE void gemm_qk(tile::Fragment<kKeys> (&scores)[kConfig.m_tiles]) {
    constexpr int kUnroll = kConfig.fp8_cache ? 1 : 16;
#pragma unroll
    for (auto& m_tile : scores) m_tile.clear();
    const tile::WarpOrigin origin = fresh_origin();
    with_cache_type([&]<DType kCache>() {
      if constexpr (kConfig.held > 0) {
        tile::gemm_qk<kConfig.type, kCache, kConfig.held, kUnroll>(scores, queries_, shared_.keys(), origin);
      }
      tile::gemm_qk<kConfig.type, kCache, kConfig.dim - kConfig.held, kUnroll>(
          scores, shared_.queries(), shared_.keys(), {origin.row, 0, kConfig.held, origin.lane});
    });
  }

  template <int kKeys>
  HEEDFUL_DEVICE void softmax_and_pv(tile::Fragment<kKeys> (&scores)[kConfig.m_tiles], int index) {
    const tile::WarpOrigin origin = fresh_origin();
    const bool is_inner = item_.work.inner.contains(index);
    if (item_.has_terms || !is_inner) {
      if (!kConfig.general && item_.has_terms) {
#pragma unroll
        for (auto& m_tile : scores) m_tile.each([&](float& score, int) { score *= item_.scale.factor; });
      }
      const core::KeyTiles& tiles = item_.work.tiles;
      const core::KeyTile keys =
          kConfig.general ? tiles.at(index, kConfig.tile_keys) : tiles.window.at(index, kConfig.tile_keys);
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile)
        finish_scores(scores[m_tile], gpu::rows_from(call_, origin.row + (m_tile * kMTileRows)), keys, is_inner);
    }
    tile::OnlineSoftmax::update_all(softmax_, scores, item_.scale.softmax_scale, [&](int m_tile) {
      if (index != 0) acc_[m_tile].scale_rows(softmax_[m_tile].correction);
    });
    with_cache_type([&]<DType kCache>() { tile::gemm_pv<kCache>(acc_, scores, shared_.values(), origin); });
  }

  HEEDFUL_DEVICE void store() {
    if constexpr (Shared<kConfig>::kValuesOffset == 0) __syncthreads();  // The output passes through V's buffer.
    const core::WorkItem& work = item_.work;
    const int first_row = arch::warp() * kWarpRows;
    if (first_row >= gpu::count_live_rows(work, call_.packing())) return;
    if constexpr (kConfig.fp8_cache) {
#pragma unroll
      for (auto& m_tile : acc_) tile::restore_channel_order(m_tile);
    }
    if (arch::comes_first(!work.is_split() && (!kConfig.general || call_.output_in_chunks)))
      return store_through(shared_.queries(), acc_, states_, call_, work, first_row);
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      const tile::WarpRows rows = gpu::rows_from(call_, first_row + (m_tile * kMTileRows));
      if (kConfig.general && !work.is_split()) {
        float factors[tile::kLaneRows];
        gpu::finish_rows(factors, states_[m_tile], problem_, work, rows, true);
        tile::store_elements(acc_[m_tile], factors, problem_, work, rows, 0);
      } else {
        gpu::store_partial<false>(acc_[m_tile], [&](int row) { return states_[m_tile][row]; }, call_, work, rows, 0);
      }
    }
  }

 private:
  static constexpr int kMTiles = kConfig.m_tiles;
  static constexpr bool kHalves = kConfig.halves_last_tile();
  static constexpr int kWarpRows = kMTiles * kMTileRows;
  using HeldQueries = tile::OperandA<core::max(kConfig.held, 16)>;

  // The thread's index goes through a shuffle, or ptxas would keep all that derives from it in registers. That would
  // leave none for the next ldmatrix, and each mma would wait for its own.
  static HEEDFUL_DEVICE tile::WarpOrigin fresh_origin() {
    const uint32_t thread = arch::per_lane(threadIdx.x);
    return {static_cast<int>(thread / arch::kWarpThreads) * kWarpRows, 0, 0,
            static_cast<int>(thread % arch::kWarpThreads)};
  }

  template <class Body>
  HEEDFUL_DEVICE void with_cache_type(Body body) const {
    tile::with_cache_type<kConfig.type, kConfig.fp8_cache>(problem_.v.dtype, body);
  }

  template <int kKeys>
  HEEDFUL_DEVICE void finish_scores(tile::Fragment<kKeys>& scores, const tile::WarpRows& rows,
                                    const core::KeyTile& keys, bool is_inner) const {
    if constexpr (kConfig.general) {
      tile::Alibi alibi;
      alibi.load(problem_.scoring.alibi_slopes, item_.work, rows);
      if constexpr (kConfig.sparse) {
        const auto visited = gpu::VisitedTiles::of(parameters_, shared_.item);
        const gpu::Square square = visited.square_of(keys);
        tile::apply_score_terms(scores, item_.scale, alibi, problem_.scoring, rows, item_.work,
                                visited.place(keys, square), {visited.uniform_bias(square)});
      } else {
        tile::apply_score_terms(scores, item_.scale, alibi, problem_.scoring, rows, item_.work, keys);
      }
      if (is_inner) return;
    }
    if constexpr (kConfig.sparse) {
      gpu::VisitedTiles::of(parameters_, shared_.item).template hide<kConfig.general>(scores, rows, item_.work, keys);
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
  HeldQueries queries_[kMTiles];
  tile::OnlineSoftmax softmax_[kMTiles];
  core::SoftmaxState states_[kMTiles][tile::kLaneRows];  // set by the mainloop
  tile::Fragment<kConfig.dim> acc_[kMTiles];
};

}  // namespace heedful::sm80
