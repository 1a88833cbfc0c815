// One warp's mainloop and epilogue: QK, softmax and PV on its slice of an item's rows, keys and channels.
#pragma once

#include "cuda/sm80/shared.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/operand_a.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/segment_totals.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_gemms.cuh"

namespace heedful::sm80 {

template <Config kConfig>
class Attention {
 public:
  using TileScores = tile::Fragment<kConfig.warp_keys>;
  using MTileScores = TileScores[kConfig.m_tiles];

  HEEDFUL_DEVICE Attention(const Parameters& parameters, Shared<kConfig>& shared, int warp)
      : parameters_(parameters),
        call_(parameters.call),
        problem_(call_.problem),
        shared_(shared),
        item_(shared.item),
        warp_(warp),
        origin_{warp % kConfig.row_warps() * kMTiles * kMTileRows,
                warp / kConfig.channel_warps() % kConfig.key_warps() * kConfig.warp_keys,
                warp % kConfig.channel_warps() * kConfig.warp_channels()} {}

  // Calls body(index) for each of the item's tiles, after `prologue` iterations that only load. Each segment starts a
  // fresh softmax and accumulator, and is merged into the totals (plan/segments.hpp).
  template <class Body>
  HEEDFUL_DEVICE void run_mainloop(core::TileRange tiles, int prologue, Body body) {
    constexpr int kSegmentTiles = tile::kSegmentKeys / kConfig.warp_keys;
    tile::SegmentTotals<kConfig.warp_channels() / 2> totals[kMTiles];
    const int end = tiles.first + tiles.count;
    int index = tiles.first - prologue;
    do {
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        softmax_[m_tile].reset();
        acc_[m_tile].clear();
      }
      for (const int stop = min(end, max(index, tiles.first) + kSegmentTiles); index < stop; ++index) body(index);
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        softmax_[m_tile].finish(states_[m_tile], shared_.scale.softmax_scale);
        if (end - tiles.first <= kSegmentTiles) continue;
        totals[m_tile].add(states_[m_tile], acc_[m_tile].values, index - tiles.first == kSegmentTiles);
      }
    } while (index < end);
  }

  HEEDFUL_DEVICE void load_query_registers() {
#pragma unroll
    for (int index = 0; index < kMTiles * HeldQueries::kSteps; ++index) {
      const int m_tile = index / HeldQueries::kSteps;
      const int step = index % HeldQueries::kSteps;
      tile::load_operand_a<kConfig.type, kConfig.type>(queries_[m_tile].steps[step], shared_.queries(),
                                                       origin_.row + (m_tile * kMTileRows), step);
    }
  }

  HEEDFUL_DEVICE void gemm_qk(MTileScores& scores, int stage) {
    constexpr int kChannels = kConfig.warp_channels();
    constexpr int kUnroll = kConfig.fp8_cache ? 1 : 16;
#pragma unroll
    for (TileScores& m_tile : scores) m_tile.clear();
    with_cache_type([&]<DType kCache>() {
      if constexpr (kConfig.role == Role::kLatent) {
        constexpr int kRopeSlice = kConfig.fp8_cache ? 32 : 16;  // the fewest channels that gemm_qk takes
        const int first_rope = origin_.channel / kChannels * kRopeSlice;
        tile::gemm_qk<kConfig.type, kCache, kChannels, kUnroll>(scores, shared_.latent_queries(), shared_.values(stage),
                                                                origin_);
        if (first_rope >= kConfig.key_dim()) return;
        tile::gemm_qk<kConfig.type, kCache, kRopeSlice, kUnroll>(scores, shared_.queries(), shared_.keys(stage),
                                                                 {origin_.row, origin_.key, first_rope});
      } else {
        if constexpr (kConfig.held > 0) {
          tile::gemm_qk<kConfig.type, kCache, kConfig.held, kUnroll>(scores, queries_, shared_.keys(stage), origin_);
        }
        tile::gemm_qk<kConfig.type, kCache, kChannels - kConfig.held, kUnroll>(
            scores, shared_.queries(), shared_.keys(stage), {origin_.row, origin_.key, origin_.channel + kConfig.held});
      }
    });
  }

  // Runs the softmax and PV of tile `index`.
  HEEDFUL_DEVICE void softmax_and_pv(MTileScores& scores, int stage, int index, bool is_inner) {
    constexpr int kSlices = kConfig.channel_warps();
    if constexpr (kSlices > 1) {
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        const auto buffer_of = [&](int slice) {
          return shared_.slices[(warp_ / kSlices * kSlices) + slice] + (m_tile * kMTileRows * kConfig.warp_keys);
        };
        tile::reduce_score_slices<kSlices>(scores[m_tile], warp_ % kSlices, buffer_of, [] { __syncthreads(); });
      }
    }
    if (shared_.has_terms || !is_inner) {
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile)
        finish_scores(scores[m_tile], rows_of(m_tile), own_keys(index), is_inner);
    }
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      if (softmax_[m_tile].update(scores[m_tile], shared_.scale.softmax_scale))
        acc_[m_tile].scale_rows(softmax_[m_tile].correction);
    }
    with_cache_type([&]<DType kCache>() { tile::gemm_pv<kCache>(acc_, scores, shared_.values(stage), origin_); });
  }

  // Writes the output, or a split's partial. All warps call it, once none uses the tiles.
  HEEDFUL_DEVICE void finish() {
    if constexpr (kConfig.role == Role::kPrefill && !kConfig.fp8_cache) {
      if (parameters_.output_in_chunks) return item_.split.is_whole() ? store_from_registers() : store_partial();
    }
    if constexpr (kConfig.general()) store_through_results();
  }

 private:
  static constexpr int kMTiles = kConfig.m_tiles;
  using HeldQueries = tile::OperandA<core::max(kConfig.held, 16)>;

  template <class Body>
  HEEDFUL_DEVICE void with_cache_type(Body body) const {
    tile::with_cache_type<kConfig.type, kConfig.fp8_cache>(problem_.v.dtype, body);
  }

  HEEDFUL_DEVICE tile::WarpRows rows_of(int m_tile) const {
    return gpu::rows_from(call_, origin_.row + (m_tile * kMTileRows));
  }

  HEEDFUL_DEVICE void finish_scores(TileScores& scores, const tile::WarpRows& rows, const core::KeyTile& keys,
                                    bool is_inner) const {
    if constexpr (kConfig.general()) {
      tile::Alibi alibi;
      alibi.load(problem_.scoring.alibi_slopes, item_.work, rows);
      tile::apply_score_terms(scores, shared_.scale, alibi, problem_.scoring, rows, item_.work, keys);
      if (!is_inner) tile::hide_invisible(scores, rows, item_.work, keys);
    } else {
      tile::apply_factor(scores, shared_.scale.factor);
      tile::hide_outside_window(scores, rows, shared_.first_window, keys);
    }
  }

  // Returns this warp's keys of tile `index`: none if they all lie past the item's last.
  HEEDFUL_DEVICE core::KeyTile own_keys(int index) const {
    const core::KeyTile keys = item_.work.tiles.at(index, kConfig.tile_keys());
    if (kConfig.key_warps() == 1) return keys;
    if (origin_.key >= keys.keys.end - keys.first_key) return {};
    return {keys.first_key + origin_.key, keys.keys};
  }

  // The general epilogue, for any output or partial. It merges the warps that share rows, through shared memory.
  HEEDFUL_DEVICE void store_through_results() {
#pragma unroll
    for (int round = 0; round < kMTiles * tile::kLaneRows; ++round) {
      if (round * kResultRows >= gpu::count_live_rows(item_.work, call_.schedule.packing)) return;
      const int m_tile = round / tile::kLaneRows;
      const int lane_row = round % tile::kLaneRows;
      auto& result = shared_.results[warp_][tile::row_in_warp(0)];
      result.state = states_[m_tile][lane_row];
      tile::store_acc<kConfig.fp8_cache>(result.acc, acc_[m_tile], lane_row);
      __syncthreads();
      store_results(round * kResultRows);
      __syncthreads();
    }
  }

  // Merges and stores kResultRows of each warp's rows, from `first_row` on.
  HEEDFUL_DEVICE void store_results(int first_row) const {
    constexpr int kVecs = kConfig.dim / tile::kAccVecChannels;
    const int live_rows = gpu::count_live_rows(item_.work, call_.schedule.packing);
#pragma unroll 1
    for (int index = threadIdx.x; index < kConfig.row_warps() * kResultRows * kVecs; index += kThreads) {
      const int vec = index % kVecs;
      const int own_row = index / kVecs % kResultRows;
      const int row_warp = index / kVecs / kResultRows;
      const int row = (row_warp * kMTiles * kMTileRows) + first_row + own_row;
      if (row >= live_rows) break;
      const int first_warp = row_warp + (vec * tile::kAccVecChannels / kConfig.warp_channels());
      const auto result_of = [&](int key_warp) -> auto& {
        return shared_.results[first_warp + (key_warp * kConfig.channel_warps())][own_row];
      };
      gpu::finish_vec(call_, item_, shared_.split_group.partial(shared_.split_group.own), {row, vec},
                      kConfig.key_warps(), result_of, item_.work.poisoned != 0);
    }
  }

  HEEDFUL_DEVICE void store_from_registers() {
    core::WorkItem live = item_.work;
    live.rows.count = live.len_q;  // the rows with no query are filled elsewhere
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      float factors[tile::kLaneRows];
#pragma unroll
      for (int row = 0; row < tile::kLaneRows; ++row) {
        const tile::Row at = rows_of(m_tile).of_lane(live, row);
        const core::RowResult result = tile::finish_row(states_[m_tile][row], problem_, live, at);
        if (problem_.lse && tile::quad_lane() == 0) tile::store_lse(result.lse, problem_, live, at);
        factors[row] = result.factor * tile::output_scale(problem_.scales, live);
      }
      tile::store_in_chunks<kConfig.type>(acc_[m_tile], factors, problem_, live, rows_of(m_tile), 0);
    }
  }

  HEEDFUL_DEVICE void store_partial() {
#pragma unroll
    for (int round = 0; round < kMTiles * tile::kLaneRows; ++round) {
      const int m_tile = round / tile::kLaneRows;
      const int lane_row = round % tile::kLaneRows;
      const int row = rows_of(m_tile).first_row + tile::row_in_warp(lane_row);
      if (row >= gpu::count_live_rows(item_.work, call_.schedule.packing)) return;
      float* const partial_row = call_.partial_row(shared_.split_group.partial(shared_.split_group.own), row);
      core::SoftmaxState state = states_[m_tile][lane_row];
      if (item_.work.poisoned != 0) state.row_sum = core::kNaN;
      if (tile::quad_lane() == 0) gpu::store_partial_state(partial_row, state);
      tile::store_acc<false>(partial_row + plan::kLineFloats, acc_[m_tile], lane_row);
    }
  }

  const Parameters& parameters_;
  const gpu::DecodeCall& call_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  gpu::DecodeItem& item_;
  const int warp_;
  const tile::WarpOrigin origin_;
  HeldQueries queries_[kMTiles];
  tile::OnlineSoftmax softmax_[kMTiles];
  core::SoftmaxState states_[kMTiles][tile::kLaneRows];  // set by the mainloop
  tile::Fragment<kConfig.warp_channels()> acc_[kMTiles];
};

}  // namespace heedful::sm80
