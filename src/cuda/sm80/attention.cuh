// One warp's share of an item: its rows, keys and channels of every tile. All warps go through the tiles in step.
#pragma once

#include "cuda/sm80/loads.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/warp_products.cuh"

namespace heedful::sm80 {

template <Config kConfig>
class Attention {
 public:
  HEEDFUL_DEVICE Attention(const Parameters& parameters, Shared<kConfig>& shared, int warp)
      : parameters_(parameters),
        call_(parameters.call),
        problem_(call_.problem),
        shared_(shared),
        item_(shared.item),
        warp_(warp),
        corner_{warp % kConfig.row_warps() * kSlabs * kSlabRows,
                warp / kConfig.channel_warps() % kConfig.key_warps() * kConfig.warp_keys,
                warp % kConfig.channel_warps() * kConfig.warp_channels()} {}

  HEEDFUL_DEVICE void run() {
    auto& inputs = shared_.inputs;
    load_queries<kConfig, false>(inputs.q, call_, item_.work);
    if constexpr (kLatent) load_queries<kConfig, true>(inputs.q_latent.at[0], call_, item_.work);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      softmax_[slab].reset();
      sums_[slab].clear();
    }
    const core::TileRange tiles = item_.tiles;
    const core::TileRange inner = item_.work.inner;
    // Each round starts a tile's first load, so there is a round before the first tile.
    for (int index = tiles.first - 1, end = tiles.first + tiles.count; index < end; ++index) {
      const bool computes = index >= tiles.first;
      const int stage = index & (Shared<kConfig>::kStages - 1);
      Scores scores[kSlabs];
      if (computes) {
        meet();
        if (!kLatent) load<false>(inputs.v[0], index, inner);
        if (!kLatent) multiply_keys(scores, 0);
        if (!kLatent) meet();
      }
      if (index + 1 < end) {
        load<true>(inputs.k[kLatent ? 1 - stage : 0], index + 1, inner);
        if constexpr (kLatent) load<false>(inputs.v[1 - stage], index + 1, inner);
      }
      if (!computes) continue;
      if (kLatent) multiply_keys(scores, stage);
      make_weights(scores, index, inner.contains(index));
      with_cache_type([&]<DType kCache>() { tile::multiply_values<kCache>(sums_, scores, inputs.v[stage], corner_); });
    }
    meet();
    finish();
  }

 private:
  static constexpr int kSlabs = kConfig.slabs;
  static constexpr bool kLatent = Shared<kConfig>::kLatent;
  using Scores = tile::Fragment<kConfig.warp_keys>;

  // Every load so far has landed, and no warp still reads what the next will overwrite.
  static HEEDFUL_DEVICE void meet() {
    arch::wait_for_copies();
    __syncthreads();
  }

  template <bool kKeys, class Tile>
  HEEDFUL_DEVICE void load(Tile& tile, int index, core::TileRange inner) const {
    load_tile<kConfig, kKeys>(tile, parameters_, shared_, index, inner.contains(index), warp_);
  }

  template <class Body>
  HEEDFUL_DEVICE void with_cache_type(Body body) const {
    tile::with_cache_type<kConfig.type, kConfig.fp8_cache>(problem_.v.dtype, body);
  }

  HEEDFUL_DEVICE tile::WarpRows rows_of(int slab) const {
    return gpu::rows_from(call_, corner_.row + (slab * kSlabRows));
  }

  HEEDFUL_DEVICE void multiply_keys(Scores (&scores)[kSlabs], int stage) {
    constexpr int kChannels = kConfig.warp_channels();
    constexpr int kUnroll = kConfig.fp8_cache ? 1 : 8;
    auto& inputs = shared_.inputs;
#pragma unroll
    for (Scores& slab : scores) slab.clear();
    with_cache_type([&]<DType kCache>() {
      if constexpr (kLatent) {
        constexpr int kRopeShare = 32;  // the fewest channels that a product takes
        const int first_rope = corner_.channel / kChannels * kRopeShare;
        tile::multiply_keys<kConfig.type, kCache, kChannels, kUnroll>(scores, inputs.q_latent.at[0], inputs.v[stage],
                                                                      corner_);
        if (first_rope >= kConfig.key_dim()) return;
        tile::multiply_keys<kConfig.type, kCache, kRopeShare, kUnroll>(scores, inputs.q, inputs.k[stage],
                                                                       {corner_.row, corner_.key, first_rope});
      } else {
        tile::multiply_keys<kConfig.type, kCache, kChannels, kUnroll>(scores, inputs.q, inputs.k[stage], corner_);
      }
    });
  }

  HEEDFUL_DEVICE void make_weights(Scores (&scores)[kSlabs], int index, bool is_inner) {
    constexpr int kShares = kConfig.channel_warps();
    if constexpr (kShares > 1) {
      static_assert(kSlabs == 1);
      const auto buffer_of = [&](int share) { return shared_.shares[(warp_ / kShares * kShares) + share]; };
      tile::add_up_shares<kShares>(scores[0], warp_ % kShares, buffer_of, [] { __syncthreads(); });
    }
    if (shared_.has_terms || !is_inner) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) finish_scores(scores[slab], rows_of(slab), own_keys(index), is_inner);
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (softmax_[slab].update(scores[slab], shared_.scale.unit)) sums_[slab].scale_rows(softmax_[slab].correction);
    }
  }

  HEEDFUL_DEVICE void finish_scores(Scores& scores, const tile::WarpRows& rows, const core::KeyTile& keys,
                                    bool is_inner) const {
    if constexpr (kConfig.general) {
      tile::Alibi alibi;
      alibi.load(problem_.scoring.alibi_slopes, item_.work, rows);
      tile::apply_score_terms(scores, shared_.scale, alibi, problem_.scoring, rows, item_.work, keys);
      if (!is_inner) tile::hide_invisible(scores, rows, item_.work, keys);
    } else {
      tile::apply_factor(scores, shared_.scale.factor);
      tile::hide_outside_window(scores, rows, shared_.first_window, keys);
    }
  }

  // A warp whose keys all lie past the last has none.
  HEEDFUL_DEVICE core::KeyTile own_keys(int index) const {
    const core::KeyTile keys = item_.work.tiles.at(index, kConfig.tile_keys());
    if (kConfig.key_warps() == 1) return keys;
    if (corner_.key >= keys.keys.end - keys.first_key) return {};
    return {keys.first_key + corner_.key, keys.keys};
  }

  HEEDFUL_DEVICE void finish() {
#pragma unroll
    for (tile::OnlineSoftmax& softmax : softmax_) softmax.finish();
    if constexpr (kConfig.role == Role::kPrefill && !kConfig.fp8_cache) {
      if (parameters_.output_in_chunks) return store_from_registers();
    }
    if constexpr (kConfig.general) store_through_results();
  }

  // This merges the warps that share rows, and takes any output, parts included.
  HEEDFUL_DEVICE void store_through_results() {
#pragma unroll
    for (int round = 0; round < kSlabs * tile::kLaneRows; ++round) {
      const int slab = round / tile::kLaneRows;
      const int lane_row = round % tile::kLaneRows;
      auto& result = shared_.results[warp_][tile::row_in_warp(0)];
      result.state = softmax_[slab].state(lane_row, shared_.scale.unit);
      tile::store_sums<kConfig.fp8_cache>(result.sums, sums_[slab], lane_row);
      __syncthreads();
      store_results(round * kResultRows);
      __syncthreads();
    }
  }

  // Of each warp's rows from `first_row` on.
  HEEDFUL_DEVICE void store_results(int first_row) const {
    constexpr int kGroups = kConfig.dim / tile::kGroupChannels;
    const int live_rows = gpu::count_live_rows(item_.work, call_.cut.packing);
#pragma unroll 1
    for (int index = threadIdx.x; index < kConfig.row_warps() * kResultRows * kGroups; index += kThreads) {
      const int group = index % kGroups;
      const int own_row = index / kGroups % kResultRows;
      const int row_warp = index / kGroups / kResultRows;
      const int row = (row_warp * kSlabs * kSlabRows) + first_row + own_row;
      if (row >= live_rows) break;
      const int first_warp = row_warp + (group * tile::kGroupChannels / kConfig.warp_channels());
      const auto result_of = [&](int key_warp) -> auto& {
        return shared_.results[first_warp + (key_warp * kConfig.channel_warps())][own_row];
      };
      gpu::finish_group(call_, item_, shared_.slot, {row, group}, kConfig.key_warps(), result_of,
                        item_.work.spoiled != 0);
    }
  }

  HEEDFUL_DEVICE void store_from_registers() {
    core::WorkItem live = item_.work;
    live.rows.count = live.len_q;  // the other rows are filled apart
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      float factors[tile::kLaneRows];
#pragma unroll
      for (int row = 0; row < tile::kLaneRows; ++row) {
        const tile::Row at = rows_of(slab).of_lane(live, row);
        const core::RowResult result =
            tile::finish_row(softmax_[slab].state(row, shared_.scale.unit), problem_, live, at);
        if (problem_.lse && tile::quad_lane() == 0) tile::store_lse(result.lse, problem_, live, at);
        factors[row] = result.factor * tile::output_scale(problem_.scales, live);
      }
      tile::store_in_chunks<kConfig.type>(sums_[slab], factors, problem_, live, rows_of(slab), 0);
    }
  }

  const Parameters& parameters_;
  const gpu::DecodeCall& call_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  gpu::DecodeItem& item_;
  const int warp_;
  const tile::WarpCorner corner_;
  tile::OnlineSoftmax softmax_[kSlabs];
  tile::Fragment<kConfig.warp_channels()> sums_[kSlabs];
};

}  // namespace heedful::sm80
