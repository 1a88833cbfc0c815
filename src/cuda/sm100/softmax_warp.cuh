// A softmax warp turns scores into weights, rescales the sums in tensor memory, and stores them at an item's end.
//
// Two threads share a row, in warps that are two apart. Each has half of a tile's keys, and half of the channels.
#pragma once

#include "cuda/common/parts.cuh"
#include "cuda/sm100/shared.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/segment_totals.cuh"
#include "cuda/tile/softmax.cuh"

namespace heedful::sm100 {

inline constexpr int kHalfWarps = kSoftmaxWarps / kBlocks;

// E4M3 ends at 448, and at 2^-9. So its weights are raised by 2^8, which leaves their reference little headroom.
template <DType kType>
inline constexpr float kWeightFactor = core::is_fp8(kType) ? 0x1p8F : 1.0F;

// For tile::SoftmaxOver.
template <DType kType>
struct RowOfTwoWarps {
  static constexpr int kRows = 1;
  static constexpr float kHeadroomLog2 = core::is_fp8(kType) ? 0.75F : 8.0F;

  static HEEDFUL_DEVICE bool any(bool condition) { return arch::named_barrier_any(barrier(), kBothWarps, condition); }
  static HEEDFUL_DEVICE float max(float value) { return fmaxf(value, of_partner(value)); }
  static HEEDFUL_DEVICE float sum(float value) { return value + of_partner(value); }

 private:
  static constexpr int kBothWarps = kBlocks * arch::kWarpThreads;

  static HEEDFUL_DEVICE int barrier() { return 1 + static_cast<int>(threadIdx.x / arch::kWarpThreads % kHalfWarps); }

  static HEEDFUL_DEVICE float of_partner(float value) {
    float* const exchange = arch::dynamic_shared<Shared<kType>>().exchange;
    exchange[threadIdx.x] = value;
    arch::named_barrier_sync(barrier(), kBothWarps);
    const float other = exchange[threadIdx.x ^ kBlockRows];
    arch::named_barrier_sync(barrier(), kBothWarps);
    return other;
  }
};

// A thread's scores, with the interface of a tile::Fragment.
struct HalfRow {
  static constexpr int kPerRow = kHalfKeys;

  float values[kPerRow];

  HEEDFUL_DEVICE float& at(int /*row*/, int index) { return values[index]; }

  template <class Visit>
  HEEDFUL_DEVICE void each(Visit visit) {
#pragma unroll
    for (float& value : values) visit(value, 0);
  }
};

template <DType kType>
class SoftmaxWarp {
 public:
  HEEDFUL_DEVICE SoftmaxWarp(const Parameters& parameters, Shared<kType>& shared, int warp)
      : call_(parameters.call),
        problem_(call_.problem),
        shared_(shared),
        tensor_memory_(arch::uniform(shared.tensor_memory)),
        warp_(warp) {}

  HEEDFUL_DEVICE void run() {
    shared_.each_item([&](gpu::DecodeItem& item) {
      gpu::fill_empty_rows(call_, item, {(arch::cluster_rank() * kSoftmaxWarps) + warp_, kBlocks * kSoftmaxWarps});
      const core::Share threads{static_cast<int32_t>(threadIdx.x), kSoftmaxWarps * arch::kWarpThreads};
      if (gpu::has_bad_lookups(call_, item, threads)) item.work.spoiled = 1;
      __syncwarp();
      finish(item, weigh_tiles(item));
    });
  }

 private:
  static constexpr int kRunColumns = arch::TensorRun::kColumns;

  HEEDFUL_DEVICE int half() const { return warp_ / kHalfWarps; }
  HEEDFUL_DEVICE int first_row() const { return warp_ % kHalfWarps * arch::kWarpThreads; }
  HEEDFUL_DEVICE int own_row() const { return first_row() + arch::lane(); }
  HEEDFUL_DEVICE arch::TensorRun run_at(int column) const { return {tensor_memory_ + column, warp_}; }

  // The panel rows that this warp alone writes.
  HEEDFUL_DEVICE uint32_t weights_address(int row, int chunk) const {
    return shared_.weights.address(row, (half() * arch::kChunksPerPanelRow) + chunk);
  }

  // Until the tensor cores have used the last weights that were handed over.
  HEEDFUL_DEVICE void wait_for_sums() const {
    shared_.summed.wait(weights_.parity() ^ 1U);
    arch::fence_tensor_work_after_sync();
  }

  HEEDFUL_DEVICE core::SoftmaxState weigh_tiles(const gpu::DecodeItem& item) {
    const int tiles = arch::uniform(item.tiles.count);
    tile::SegmentTotals<kHalfChannels, 1> totals;
    core::SoftmaxState states[1];
    for (int done = 0; done < tiles; done += kSegmentTiles) {
      weigh_segment(item, {done, min(tiles - done, kSegmentTiles)}, states);
      if (tiles <= kSegmentTiles) break;
      const auto weights = totals.add_states(states, done == 0);
      wait_for_sums();
      each_run_of_sums(1.0F, [&](int column, float (&sums)[kRunColumns]) {
        totals.add_values(sums, weights, column);
        run_at(kOutputColumn + column).store(sums);
      });
      arch::wait_for_tensor_stores();
    }
    return states[0];
  }

  // `turns` count from the item's first tile.
  HEEDFUL_DEVICE void weigh_segment(const gpu::DecodeItem& item, core::TileRange turns,
                                    core::SoftmaxState (&states)[1]) {
    const tile::ScoreScale scale = tile::ScoreScale::of(problem_, item.work);
    tile::SoftmaxOver<RowOfTwoWarps<kType>> softmax;
    softmax.reset();
#pragma unroll 1
    for (int turn = turns.first; turn < turns.first + turns.count; ++turn, scores_.advance(), weights_.advance()) {
      HalfRow scores = take_scores();
      if (scale.factor != 1.0F) scores.each([&](float& score, int) { score *= scale.factor; });
      if (!item.work.inner.contains(item.tiles.first + turn)) hide_invisible(scores, item, turn);
      const bool corrected = softmax.update(scores, scale.unit);
      wait_for_sums();
      store_weights(scores);
      if (corrected && turn > turns.first) rescale_sums(softmax.correction[0]);
      arch::fence_tensor_work_before_sync();
      tell_leader(shared_.weighted);
    }
    softmax.finish(states, scale.unit);
  }

  HEEDFUL_DEVICE HalfRow take_scores() const {
    shared_.scored[scores_.slot()].wait(scores_.parity());
    arch::fence_tensor_work_after_sync();
    __syncwarp();
    HalfRow scores;
#pragma unroll
    for (int column = 0; column < kHalfKeys; column += kRunColumns) {
      run_at((scores_.slot() * kHalfKeys) + column).load(scores.values + column);
    }
    return scores;
  }

  HEEDFUL_DEVICE void hide_invisible(HalfRow& scores, const gpu::DecodeItem& item, int turn) const {
    const core::KeyTile keys = half_of_tile(item, turn, half());
    const int32_t position = rows_of_block(call_).at(item.work, own_row()).position;
    const core::KeyRange seen = core::visible_keys(problem_.rules, position, item.work.len_k).window;
    const core::KeyRange columns{tile::tile_column<kHalfKeys>(max(seen.begin, keys.keys.begin), keys),
                                 tile::tile_column<kHalfKeys>(min(seen.end, keys.keys.end), keys)};
#pragma unroll
    for (int column = 0; column < kHalfKeys; ++column) {
      if (!columns.contains(column)) scores.values[column] = -core::kInfinity;
    }
  }

  HEEDFUL_DEVICE void store_weights(HalfRow& weights) const {
    constexpr int kChunkKeys = arch::kChunkBytes / Shared<kType>::kElementBytes;
    if constexpr (kWeightFactor<kType> != 1.0F)
      weights.each([](float& weight, int) { weight *= kWeightFactor<kType>; });
#pragma unroll
    for (int chunk = 0; chunk < kHalfKeys / kChunkKeys; ++chunk) {
      const auto run = tile::StoredRun<kType, kChunkKeys>::of(weights.values + (chunk * kChunkKeys));
      arch::store_chunk(weights_address(own_row(), chunk), std::bit_cast<uint4>(run));
    }
  }

  // Calls visit(the first column among the sums, its run's values times `factor`).
  template <class Visit>
  HEEDFUL_DEVICE void each_run_of_sums(float factor, Visit visit) const {
#pragma unroll 1
    for (int column = 0; column < kHalfChannels; column += kRunColumns) {
      float sums[kRunColumns];
      __syncwarp();
      run_at(kOutputColumn + column).load(sums);
#pragma unroll
      for (float& sum : sums) sum *= factor;
      visit(column, sums);
    }
  }

  HEEDFUL_DEVICE void rescale_sums(float factor) const {
    if (!__any_sync(arch::kAllLanes, factor != 1.0F)) return;
    each_run_of_sums(factor, [&](int column, const float* sums) { run_at(kOutputColumn + column).store(sums); });
    arch::wait_for_tensor_stores();
  }

  // Into the output, or a part. The rows with no query have been filled.
  HEEDFUL_DEVICE void finish(const gpu::DecodeItem& item, core::SoftmaxState state) const {
    wait_for_sums();  // after which every warp's verdict on the index data is in
    const core::WorkItem& work = item.work;
    const tile::WarpRows rows = rows_of_block(call_);
    const tile::Row row = rows.at(work, own_row());
    const bool whole = item.part.is_whole();
    void* channels = nullptr;
    float factor = 1.0F / kWeightFactor<kType>;
    if (row.live && whole) {
      const core::RowResult result = tile::finish_row(state, problem_, work, row);
      if (problem_.lse && half() == 0) tile::store_lse(result.lse, problem_, work, row);
      factor *= result.factor * tile::output_scale(problem_.scales, work);
      channels = problem_.out.row(work.rows.outer, row.out_token, row.head);
    } else if (row.live) {
      const plan::Meeting meeting = shared_.stretch.meeting_of(call_, item);
      float* const part_row = call_.part_row(meeting.slot(meeting.own), rows.first_row + own_row());
      if (work.spoiled != 0) state.sum = core::kNaN;
      if (half() == 0) gpu::store_part_state(part_row, state);
      channels = part_row + plan::kLineFloats;
    }
    if (__any_sync(arch::kAllLanes, row.live))
      store_sums(channels, whole ? problem_.out.dtype : DType::kFloat32, factor);
  }

  // A thread has a row, but neighbouring lanes should write neighbouring channels. So each run passes through the
  // warp's rows of the weights, which it fills exactly. `channels` is this thread's row in memory, or null.
  HEEDFUL_DEVICE void store_sums(void* channels, DType type, float factor) const {
    constexpr int kRowLanes = kRunColumns / tile::kGroupChannels;
    static_assert(kRowLanes == arch::kChunksPerPanelRow);
    const int own_group = arch::lane() % kRowLanes;
    each_run_of_sums(factor, [&](int column, const float* sums) {
#pragma unroll
      for (int group = 0; group < kRowLanes; ++group) {
        const auto run =
            tile::StoredRun<DType::kFloat32, tile::kGroupChannels>::of(sums + (group * tile::kGroupChannels));
        arch::store_chunk(weights_address(own_row(), group), std::bit_cast<uint4>(run));
      }
      __syncwarp();
      const int group = (((half() * kHalfChannels) + column) / tile::kGroupChannels) + own_group;
#pragma unroll 4
      for (int first = 0; first < arch::kWarpThreads; first += arch::kWarpThreads / kRowLanes) {
        const int row = first + (arch::lane() / kRowLanes);
        const auto values =
            std::bit_cast<tile::GroupSums>(arch::load_chunk(weights_address(first_row() + row, own_group)));
        const uintptr_t target = __shfl_sync(arch::kAllLanes, reinterpret_cast<uintptr_t>(channels), row);
        if (target != 0) tile::store_group(reinterpret_cast<void*>(target), type, problem_.shape.dim_v, values, group);
      }
    });
    __syncwarp();
  }

  const gpu::DecodeCall& call_;
  const core::Problem& problem_;
  Shared<kType>& shared_;
  const uint32_t tensor_memory_;
  const int warp_;
  RingCursor<kScoreBuffers> scores_;
  RingCursor<1> weights_;
};

}  // namespace heedful::sm100
