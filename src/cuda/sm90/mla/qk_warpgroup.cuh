// The MLA kernel's QK warpgroup: QK and the softmax of every tile. It passes P to the PV warpgroups in shared memory.
#pragma once

#include "cuda/arch/wgmma.cuh"
#include "cuda/sm90/mla/shared.cuh"
#include "cuda/tile/channels.cuh"
#include "cuda/tile/edge_mask.cuh"
#include "cuda/tile/operand_a.cuh"
#include "cuda/tile/output.cuh"
#include "cuda/tile/row_exponent.cuh"
#include "cuda/tile/softmax.cuh"

namespace heedful::sm90::mla {

template <Config kConfig>
class QkWarpgroup {
 public:
  HEEDFUL_DEVICE QkWarpgroup(const Parameters& parameters, Shared<kConfig>& shared, int warp)
      : parameters_(parameters), call_(parameters.call), problem_(call_.problem), shared_(shared), warp_(warp) {}

  HEEDFUL_DEVICE void run() {
    ItemQueueState item_state;
    // The long code for unusual queries follows the main loop's, by a second round of this loop.
    for (bool is_amended = false;;) {
      core::WorkItem* const item = shared_.items.open(item_state);
      if (item == nullptr) return;
      ItemNotes& notes = shared_.notes[item_state.index()];
      if (takes_notes() && !is_amended) take_notes(*item, notes);
      __syncwarp();
      for (arch::Barrier& full : shared_.full[tile_.stage.index()]) full.wait(tile_.stage.phase());
      const bool is_stack = !kConfig.listed && __any_sync(arch::kAllLanes, gpu::is_stack(*item));
      if (arch::comes_first(is_amended || !(is_stack || problem_.rotary))) {
        score(*item, notes, take_queries(*item, notes));
        shared_.items.close(item_state);
        is_amended = false;
      } else {
        if (is_stack) gather_queries(*item, stored_type());
        if (problem_.rotary) rotate_queries(*item, stored_type());
        is_amended = true;
      }
    }
  }

 private:
  using Buffers = Shared<kConfig>;
  using Queries = tile::OperandA<Buffers::kHeldChannels>;
  static constexpr int kStepChannels = arch::kStepBytes / 2;
  static constexpr int kHalfSteps = Buffers::kHalfChannels / kStepChannels;
  // The steps whose Q is not in registers take all the bandwidth of shared memory. They come last, after the first PV,
  // but first where records are converted beside QK's end.
  static constexpr int kFirstHeldStep = kConfig.records ? Buffers::kTailChannels / kStepChannels : 0;
  static constexpr int kFirstTailStep = kConfig.records ? 0 : Queries::kSteps;
  // If the next tile has arrived, and there are enough stages, its QK starts before this tile's P is published. PV
  // warpgroup 0 gets P a few wgmmas in, and PV warpgroup 1 at the end, to keep the tensor cores busy during the
  // softmax.
  static constexpr int kPublishStep = 4;
  static constexpr bool kDefers = kConfig.stages() > 2;

  // The row goes through a shuffle, or ptxas would keep all that derives from it in registers through the main loop.
  HEEDFUL_DEVICE tile::WarpRows rows() const { return gpu::rows_from(call_, arch::uniform(warp_ * tile::kWarpRows)); }
  static HEEDFUL_DEVICE void sync() { arch::named_barrier_sync(1, kWarpgroupThreads); }

  HEEDFUL_DEVICE DType stored_type() const { return kConfig.fp8_cache ? problem_.q.dtype : kConfig.type; }
  HEEDFUL_DEVICE bool converts_queries() const { return kConfig.fp8_cache && problem_.q.dtype == DType::kBFloat16; }
  HEEDFUL_DEVICE bool takes_notes() const { return warp_ == kWarpgroupWarps - 1 && arch::lane() == 0; }

  HEEDFUL_DEVICE void take_notes(core::WorkItem& item, ItemNotes& notes) const {
    notes.scale = tile::ScoreScale::of(problem_, item);
    if (notes.scale.factor != 1.0F) item.inner = {};  // only edge tiles apply the factor
  }

  // With an FP8 cache the GEMMs are in FP16, since converting to that takes a quarter of BF16's instructions. So BF16
  // queries become FP16 in place, each row scaled by a power of two that puts its largest element near FP16's maximum.
  HEEDFUL_DEVICE void convert_queries(const core::WorkItem& item, ItemNotes& notes) {
    const int first_row = rows().first_row;
    if (first_row >= gpu::count_live_rows(item, call_.packing())) return;
    const int row = first_row + (arch::lane() % tile::kWarpRows);
    const auto each_chunk = [&](auto visit) {
      const auto visit_tile = [&]<class Tile>(Tile& tile) {
#pragma unroll 4
        for (int chunk = arch::lane() / tile::kWarpRows; chunk < Tile::kRowChunks; chunk += 2) {
          visit(*static_cast<uint4*>(tile.at(row, chunk * arch::kChunkBytes)));
        }
      };
#pragma unroll 1
      for (int half = 0; half < kPvGroups; ++half) visit_tile(shared_.halves[tile_.half(half)]);
      visit_tile(shared_.ropes[tile_.stage.index()]);
    };
    tile::RowExponent range;
    each_chunk([&](uint4 chunk) { range.include(chunk); });
    range.include_lane(arch::lane() ^ tile::kWarpRows);
    each_chunk([&](uint4& chunk) { chunk = range.to_float16(chunk); });
    notes.row_factors[row] = range.undoing_factor();
    __syncwarp();
  }

  HEEDFUL_DEVICE void rotate_queries(const core::WorkItem& item, DType stored) {
    const tile::WarpRows own = rows();
    const tile::Row row = own.at(item, arch::lane() % tile::kWarpRows);
    const int32_t position = row.live ? tile::rotary_position(problem_.rotary, item, row) : -1;
    const auto channels_of = [&](int row_of_warp) {
      return [&, row_of_warp](int channel) {
        return shared_.ropes[tile_.stage.index()].at(own.first_row + row_of_warp,
                                                     channel * core::element_bytes(stored));
      };
    };
    tile::rotate_rows<4, 2>(channels_of, stored, problem_.rotary, position, call_.queries_vectorized);
    __syncwarp();
  }

  // Each warp puts its own rows of a stack where TMA would have.
  HEEDFUL_DEVICE void gather_queries(const core::WorkItem& item, DType stored) {
    const tile::WarpRows own = rows();
    const tile::Row row = own.at(item, arch::lane() / 2);
    const core::CachePlace place = gpu::query_place<true>(call_, item, row);
    const int element_bytes = core::element_bytes(stored);
    const auto copy = [&](auto& tile, const core::HeadTensor& tensor, int first_channel, int channels, int dim) {
      const auto* const source =
          static_cast<const char*>(tensor.row(place.outer, place.token, row.head)) + (first_channel * element_bytes);
      const int bytes = row.live ? (dim - first_channel) * element_bytes : 0;
#pragma unroll 1
      for (int byte = arch::lane() % 2 * arch::kChunkBytes; byte < channels * element_bytes;
           byte += 2 * arch::kChunkBytes) {
        arch::cp_async_bytes(arch::shared_address(tile.at(own.first_row + (arch::lane() / 2), byte)), source + byte,
                             core::clamp(bytes - byte, 0, arch::kChunkBytes));
      }
    };
#pragma unroll 1
    for (int half = 0; half < kPvGroups; ++half) {
      copy(shared_.halves[tile_.half(half)], problem_.q_latent, half * Buffers::kHalfChannels, Buffers::kHalfChannels,
           problem_.shape.dim_v);
    }
    copy(shared_.ropes[tile_.stage.index()], problem_.q, 0, kRopeChannels, problem_.shape.dim);
    arch::cp_async_wait_all();
    __syncwarp();
  }

  // Moves Q from its pipeline stage into registers, and what does not fit there into `q_tail` and `q_rope`.
  HEEDFUL_DEVICE Queries take_queries(const core::WorkItem& item, ItemNotes& notes) {
    const DType stored = stored_type();
    if (converts_queries()) convert_queries(item, notes);
    const int first_row = rows().first_row;
    Queries held;
    const auto take = [&]<DType kStored>() {
      const auto read = [&]<int kChannels>(tile::OperandA<kChannels>& operand, int first_step) {
#pragma unroll
        for (int step = first_step; step < first_step + operand.kSteps; ++step) {
          auto& half = shared_.halves[tile_.half(step / kHalfSteps)];
          tile::load_operand_a<kConfig.type, kStored>(operand.steps[step - first_step], half, first_row,
                                                      step % kHalfSteps);
        }
      };
      tile::OperandA<kRopeChannels> ropes;
#pragma unroll
      for (int step = 0; step < ropes.kSteps; ++step) {
        tile::load_operand_a<kConfig.type, kStored>(ropes.steps[step], shared_.ropes[tile_.stage.index()], first_row,
                                                    step);
      }
      tile::store_in_tile(ropes, shared_.q_rope, first_row);
      if constexpr (Buffers::kTailChannels > 0) {
        tile::OperandA<Buffers::kTailChannels> tail;
        read(tail, kFirstTailStep);
        tile::store_in_tile(tail, shared_.q_tail, first_row);
      }
      read(held, kFirstHeldStep);
    };
    core::is_fp8(stored) ? arch::with_fp8_type(stored, take) : take.template operator()<kConfig.type>();
    arch::fence_async_proxy();
    sync();
    for (arch::Barrier& empty : shared_.empty[tile_.stage.index()]) release(empty, parameters_.cluster);
    tile_.advance();
    return held;
  }

  HEEDFUL_DEVICE void score(const core::WorkItem& item, ItemNotes& notes, const Queries& queries) {
    tile::SegmentTotals<0> totals;
    core::SoftmaxState states[tile::kLaneRows];
    for (int left = arch::uniform(item.tiles.count());; publish_probs(kPvGroups)) {
      const int tiles = ((left - 1) % kSegmentTiles) + 1;
      score_segment(item, notes, queries, {arch::uniform(item.tiles.count()) - left, tiles}, states);
      publish_states(item, notes, states);
      const int all_tiles = arch::uniform(item.tiles.count());
      if (all_tiles > kSegmentTiles) totals.add_states(states, left == all_tiles);
      left -= tiles;
      if (left == 0) break;
    }
    if (!item.is_split()) finish_rows(item, notes, states);
    publish_probs(kPvGroups);
  }

  // The caller must publish the last tile's P.
  HEEDFUL_DEVICE void score_segment(const core::WorkItem& item, const ItemNotes& notes, const Queries& queries,
                                    core::TileRange tiles, core::SoftmaxState (&states)[tile::kLaneRows]) {
    tile::OnlineSoftmax softmax;
    softmax.reset();
    const float softmax_scale = __int_as_float(arch::uniform(__float_as_int(notes.scale.softmax_scale)));
    const int last = tiles.first + tiles.count - 1;
    bool deferred = false;
    for (int index = tiles.first;; ++index) {
      tile::Fragment<kTileKeys> scores;
      issue_qk(scores, queries, deferred);
      // These are read now, since shared memory answers slowly while the tensor cores use it.
      const bool is_edge = !item.inner.contains(index);
      const sparse::SeenKeys::Rows seen = next_seen_keys();
      const float factor = kConfig.listed ? notes.scale.factor : 1.0F;
      const int first_row = rows().first_row;
      auto next = tile_.stage;
      next.advance();
      arch::wgmma_wait<0>(scores.values);
      if (converts_queries()) {
        const float* const own = notes.row_factors + first_row;
        scores.scale_rows({own[tile::row_in_warp(0)], own[tile::row_in_warp(1)]});
      }
      if constexpr (kConfig.listed) {
        sparse::SeenKeys::hide(scores, seen, factor);
      } else if (is_edge) {
        tile::apply_factor(scores, notes.scale.factor);
        tile::hide_outside_window(scores, rows(), item.first_window, item.tiles.window.at(index, kTileKeys));
      }
      deferred = kDefers && index != last && shared_.full[next.index()][0].has_completed(next.phase());
      const bool corrected = softmax.update(scores, softmax_scale);
      if (tile::quad_lane() == 0) {
        shared_.corrections[tile_.stage.index()][threadIdx.x % kWarpgroupThreads / tile::kQuadLanes] =
            corrected ? float2{softmax.correction[0], softmax.correction[1]} : float2{1.0F, 1.0F};
      }
      sync();  // P may overwrite the ropes only when no warp still reads them
      tile::store_in_tile<kConfig.type>(scores, shared_.ropes[tile_.stage.index()], first_row);
      if (index == last) break;
      tile_.advance();
      deferred = __all_sync(arch::kAllLanes, deferred);
      if (!deferred) publish_probs(kPvGroups);
    }
    tile_.advance();
    softmax.finish(states, softmax_scale);
  }

  HEEDFUL_DEVICE sparse::SeenKeys::Rows next_seen_keys() {
    if constexpr (kConfig.listed) return shared_.lists.at->found.seen(listed_tiles_++).read(rows());
    return {};
  }

  HEEDFUL_DEVICE void issue_qk(tile::Fragment<kTileKeys>& scores, const Queries& queries, bool deferred) {
    using Half = typename Buffers::Half;
    using Ropes = typename Buffers::Ropes;
    const auto operand = [](const auto& tile) { return arch::SharedOperand::at(tile.address()); };
    const arch::SharedOperand halves[] = {operand(shared_.halves[tile_.half(0)]),
                                          operand(shared_.halves[tile_.half(1)])};
    const auto ropes = operand(shared_.ropes[tile_.stage.index()]);
    const auto wait_for_half = [&](int half) { shared_.full[tile_.stage.index()][half].wait(tile_.stage.phase()); };
    // Whoever converts a tile fences it, but not what lands later.
    const bool needs_fence = !kConfig.records && !kConfig.fp8_cache && parameters_.gathers;
    if (!deferred) wait_for_half(0);
#pragma unroll
    for (int step = 0; step < kPvGroups * kHalfSteps; ++step) {
      if (step == kPublishStep) {
        if (deferred) publish_probs(1);
        arch::wgmma_fence();
      }
      if (step == kHalfSteps) wait_for_half(1);
      if (step % kHalfSteps == 0) {
        if (needs_fence) arch::fence_async_proxy();
        arch::wgmma_fence();
      }
      const auto keys = halves[step / kHalfSteps].advanced(arch::step_along_rows<Half>(step % kHalfSteps));
      if (const int held = step - kFirstHeldStep; held >= 0 && held < Queries::kSteps) {
        arch::wgmma<kConfig.type, arch::Along::kK>(scores.values, queries.steps[held], keys, step > 0);
      } else {
        const uint32_t bytes = arch::step_along_rows<typename Buffers::QueryTail>(step - kFirstTailStep);
        arch::wgmma<kConfig.type, arch::Along::kK>(scores.values, operand(shared_.q_tail).advanced(bytes), keys,
                                                   step > 0);
      }
    }
#pragma unroll
    for (int step = 0; step < kRopeChannels / kStepChannels; ++step) {
      const uint32_t bytes = arch::step_along_rows<Ropes>(step);
      arch::wgmma<kConfig.type, arch::Along::kK>(scores.values, operand(shared_.q_rope).advanced(bytes),
                                                 ropes.advanced(bytes), true);
    }
    arch::wgmma_commit();
    if (deferred) shared_.probs_ready[tile_.stage.previous_index()][1].arrive();
  }

  // Publishes the previous tile's P to the first `pv_groups` PV warpgroups.
  HEEDFUL_DEVICE void publish_probs(int pv_groups) {
    arch::fence_async_proxy();
#pragma unroll
    for (int pv_group = 0; pv_group < pv_groups; ++pv_group)
      shared_.probs_ready[tile_.stage.previous_index()][pv_group].arrive();
  }

  HEEDFUL_DEVICE void publish_states(const core::WorkItem& work, ItemNotes& notes,
                                     const core::SoftmaxState (&states)[tile::kLaneRows]) const {
    core::SoftmaxState* const own = notes.states + rows().first_row;
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      if (tile::quad_lane() != 0) continue;
      own[tile::row_in_warp(row)] = {states[row].row_max, work.poisoned != 0 ? core::kNaN : states[row].row_sum};
    }
  }

  // Stores the LSE, and leaves the output's factors in `notes`.
  HEEDFUL_DEVICE void finish_rows(const core::WorkItem& work, ItemNotes& notes,
                                  const core::SoftmaxState (&states)[tile::kLaneRows]) const {
    const tile::WarpRows own = rows();
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      const tile::Row at = own.of_lane(work, row);
      if (!at.live || tile::quad_lane() != 0) continue;
      const core::RowResult result = tile::finish_row(states[row], problem_, work, at);
      if (problem_.lse) tile::store_lse(result.lse, problem_, work, at);
      notes.row_factors[own.first_row + tile::row_in_warp(row)] =
          result.factor * tile::output_scale(problem_.scales, work);
    }
  }

  const Parameters& parameters_;
  const gpu::Call& call_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  const int warp_;
  TileState<kConfig> tile_;
  uint32_t listed_tiles_ = 0;
};

}  // namespace heedful::sm90::mla
