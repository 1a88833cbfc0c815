// A warp's 16 rows of one M tile, on their way past all of the item's keys.
#pragma once

#include "cuda/short_prefill/config.hpp"
#include "cuda/tile/output.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_gemms.cuh"
#include "cuda/tile/warpgroup_gemms.cuh"

namespace heedful::short_prefill {

// It holds a warp's queries, and then their output.
template <Config kConfig>
using WarpTile = arch::SwizzledTile<tile::kWarpRows, kConfig.row_bytes()>;

template <Config kConfig>
struct KeyValueTile {
  arch::SwizzledTile<kConfig.tile_keys, kConfig.row_bytes()> keys;
  arch::SwizzledTile<kConfig.tile_keys, kConfig.row_bytes()> values;
};

template <Config kConfig>
class Attention {
 public:
  HEEDFUL_DEVICE Attention(const gpu::Call& call, const core::WorkItem& item, const KeyValueTile<kConfig>* tiles)
      : call_(call),
        problem_(call.problem),
        item_(item),
        tiles_(tiles),
        scale_(tile::ScoreScale::of(problem_, item)),
        out_factor_(tile::output_scale(problem_.scales, item)),
        sink_logit_(tile::sink_logit(problem_, item.first_head)) {}

  // Replaces the queries, which are the item's from `first_query` on, with their output. With wgmma, a warp that has
  // none must still take part in the GEMMs.
  HEEDFUL_DEVICE void run(WarpTile<kConfig>& rows, int first_query, bool has_queries) const {
    if (!kConfig.uses_wgmma && !has_queries) return;
    tile::OnlineSoftmax softmax;
    softmax.reset();
    Accumulator acc[1];
    acc[0].clear();
    const int count = arch::uniform(item_.tiles.window.tiles);
    int index = 0;
#pragma unroll 1
    do {
      Scores scores[1];
      gemm_qk(scores, rows, tiles_[index]);
      Probs probs[1];
      if (has_queries) {
        finish_scores(scores[0], first_query, index);
        if (kIsOptimistic && index == 0) softmax.estimate_row_max(scores[0]);
        if (!kIsOptimistic ||
            !softmax.try_optimistic_update<kConfig.type, false>(scores[0], scale_.softmax_scale, {}, probs[0])) {
          if (softmax.update(scores[0], scale_.softmax_scale) && index != 0) acc[0].scale_rows(softmax.correction);
          probs[0].template round_from<kConfig.type>(scores[0]);
        }
      } else {
        probs[0] = {};
      }
      gemm_pv(acc, probs, tiles_[index]);
    } while (++index < count);
    if (has_queries) finish(rows, acc[0], softmax, first_query);
  }

 private:
  using Scores = tile::Fragment<kConfig.tile_keys>;
  using Probs = tile::OperandA<kConfig.tile_keys>;
  using Accumulator = tile::Fragment<kConfig.dim>;
  // The optimistic softmax needs registers for the scores and P at once.
  static constexpr bool kIsOptimistic =
      kConfig.uses_wgmma && !kConfig.has_terms && kConfig.dim + kConfig.tile_keys <= 144;

  // The lane goes through a shuffle, or ptxas would keep all that derives from it in registers.
  static HEEDFUL_DEVICE tile::WarpOrigin fresh_origin() {
    return {0, 0, 0, static_cast<int>(arch::per_lane(arch::lane()))};
  }

  static HEEDFUL_DEVICE void gemm_qk(Scores (&scores)[1], WarpTile<kConfig>& rows, const KeyValueTile<kConfig>& tile) {
    if constexpr (kConfig.uses_wgmma) {
      // Q is read anew for each tile. Where it stays in registers, ptxas 13.0 lets P overwrite it.
      tile::OperandA<kConfig.dim> queries;
#pragma unroll
      for (int step = 0; step < queries.kSteps; ++step)
        tile::load_query_step<false>(queries.steps[step], rows, 0, step);
      tile::wgmma_qk<kConfig.type, kConfig.dim>(
          scores[0], [&](int step) -> auto& { return queries.steps[step]; }, tile.keys);
    } else {
      scores[0].clear();
      tile::gemm_qk<kConfig.type, kConfig.type, kConfig.dim, kConfig.dim / 16>(scores, rows, tile.keys, fresh_origin());
    }
  }

  static HEEDFUL_DEVICE void gemm_pv(Accumulator (&acc)[1], const Probs (&probs)[1],
                                     const KeyValueTile<kConfig>& tile) {
    if constexpr (kConfig.uses_wgmma) {
      tile::wgmma_pv<kConfig.type>(acc[0], probs[0], tile.values);
    } else {
      tile::gemm_pv<kConfig.type>(acc, probs, tile.values, fresh_origin());
    }
  }

  HEEDFUL_DEVICE void finish_scores(Scores& scores, int first_query, int index) const {
    const core::KeyTile keys = item_.tiles.window.at(index, kConfig.tile_keys);
    if constexpr (kConfig.has_terms) {
      const tile::WarpRows rows{call_.packing(), problem_.rules, first_query / kMTileRows, first_query % kMTileRows};
      tile::Alibi alibi;
      alibi.load(problem_.scoring.alibi_slopes, item_, rows);
      tile::apply_score_terms(scores, scale_, alibi, problem_.scoring, rows, item_, keys);
      if (!item_.inner.contains(index)) tile::hide_outside_window(scores, rows, item_.first_window, keys);
    } else {
      tile::apply_factor(scores, scale_.factor);
      tile::hide_columns_from(scores, arch::uniform(keys.keys.end - keys.first_key));
    }
  }

  HEEDFUL_DEVICE void finish(WarpTile<kConfig>& rows, Accumulator& acc, const tile::OnlineSoftmax& softmax,
                             int first_query) const {
    core::SoftmaxState states[tile::kLaneRows];
    softmax.finish(states, scale_.softmax_scale);
    __syncwarp();  // All lanes have read their queries.
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      const core::RowResult result = core::finish_row(states[row], sink_logit_);
      if (problem_.lse) {
        const int32_t query = item_.first_query + first_query + tile::row_in_warp(row);
        const bool stores = query < item_.len_q && tile::quad_lane() == 0;
        tile::store_lse(result.lse, problem_, item_,
                        {.head = item_.first_head, .out_token = item_.rows.start + query, .stored = stores});
      }
      tile::stage_row<kConfig.type>(rows, row * tile::kWarpRows / tile::kLaneRows, arch::lane(), acc, row,
                                    result.factor * out_factor_);
    }
    __syncwarp();
  }

  const gpu::Call& call_;
  const core::Problem& problem_;
  const core::WorkItem& item_;
  const KeyValueTile<kConfig>* const tiles_;
  const tile::ScoreScale scale_;
  const float out_factor_;
  const float sink_logit_;
};

}  // namespace heedful::short_prefill
