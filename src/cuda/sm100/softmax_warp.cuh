// A softmax warp computes P from the scores, rescales the accumulator in tensor memory, and runs the epilogue.
//
// Two threads share a row, in warps that are two apart. Each has half of a tile's keys, and half of the channels.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/sm100/shared.cuh"
#include "cuda/tile/merge.cuh"
#include "cuda/tile/score_terms.cuh"
#include "cuda/tile/segment_totals.cuh"
#include "cuda/tile/softmax.cuh"

namespace heedful::sm100 {

inline constexpr int kWarpsPerHalf = kSoftmaxWarps / kCtas;

// E4M3 spans only 2^-9 to 448. So P is multiplied by 2^8, which leaves `row_max` little headroom.
template <DType kType>
inline constexpr float kProbFactor = core::is_fp8(kType) ? 0x1p8F : 1.0F;

// The reductions over a row's two threads, for tile::SoftmaxOver.
template <DType kType>
struct RowOfTwoWarps {
  static constexpr int kRows = 1;
  static constexpr float kHeadroomLog2 = core::is_fp8(kType) ? 0.75F : 8.0F;

  static HEEDFUL_DEVICE bool any(bool condition) { return arch::named_barrier_any(barrier(), kBothWarps, condition); }
  static HEEDFUL_DEVICE float max(float value) { return fmaxf(value, of_partner(value)); }
  static HEEDFUL_DEVICE float sum(float value) { return value + of_partner(value); }

 private:
  static constexpr int kBothWarps = kCtas * arch::kWarpThreads;

  static HEEDFUL_DEVICE int barrier() { return 1 + static_cast<int>(threadIdx.x / arch::kWarpThreads % kWarpsPerHalf); }

  static HEEDFUL_DEVICE float of_partner(float value) {
    float* const exchange = arch::dynamic_shared<Shared<kType>>().exchange;
    exchange[threadIdx.x] = value;
    arch::named_barrier_sync(barrier(), kBothWarps);
    const float other = exchange[threadIdx.x ^ kCtaRows];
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
    shared_.items.each([&](const core::WorkItem& item) { finish(item, run_softmax(item)); });
  }

 private:
  static constexpr int kVecColumns = arch::TensorMemoryVec::kColumns;

  HEEDFUL_DEVICE int half() const { return warp_ / kWarpsPerHalf; }
  HEEDFUL_DEVICE int first_row() const { return warp_ % kWarpsPerHalf * arch::kWarpThreads; }
  HEEDFUL_DEVICE int own_row() const { return first_row() + arch::lane(); }
  HEEDFUL_DEVICE arch::TensorMemoryVec vec_at(int column) const { return {tensor_memory_ + column, warp_}; }

  // Returns an address in P's tile, in the panel of this warp's half. No other warp writes this warp's rows there.
  HEEDFUL_DEVICE uint32_t probs_address(int row, int chunk) const {
    return shared_.probs.address(row, (half() * arch::kChunksPerPanelRow) + chunk);
  }

  // Waits until the PV of the last P is complete, which frees both the accumulator and P's tile.
  HEEDFUL_DEVICE void wait_for_acc() const {
    shared_.pv_done.wait(probs_.phase() ^ 1U);
    arch::fence_tensor_work_after_sync();
  }

  // Runs the softmax segment by segment (plan/segments.hpp), and leaves their total in the accumulator.
  HEEDFUL_DEVICE core::SoftmaxState run_softmax(const core::WorkItem& item) {
    const int tiles = arch::uniform(item.tiles.count());
    tile::SegmentTotals<kHalfChannels, 1> totals;
    core::SoftmaxState states[1];
    for (int done = 0; done < tiles; done += kSegmentTiles) {
      run_segment(item, {done, min(tiles - done, kSegmentTiles)}, states);
      if (tiles <= kSegmentTiles) break;
      const auto weights = totals.add_states(states, done == 0);
      wait_for_acc();
      each_acc_vec(1.0F, [&](int column, float (&acc)[kVecColumns]) {
        totals.add_values(acc, weights, column);
        vec_at(kOutputColumn + column).store(acc);
      });
      arch::wait_for_tensor_stores();
    }
    return states[0];
  }

  HEEDFUL_DEVICE void run_segment(const core::WorkItem& item, core::TileRange tiles, core::SoftmaxState (&states)[1]) {
    const tile::ScoreScale scale = tile::ScoreScale::of(problem_, item);
    tile::SoftmaxOver<RowOfTwoWarps<kType>> softmax;
    softmax.reset();
#pragma unroll 1
    for (int iteration = tiles.first; iteration < tiles.first + tiles.count;
         ++iteration, scores_.advance(), probs_.advance()) {
      HalfRow scores = load_scores();
      if (scale.factor != 1.0F) scores.each([&](float& score, int) { score *= scale.factor; });
      if (!item.inner.contains(iteration)) hide_invisible(scores, item, iteration);
      const bool corrected = softmax.update(scores, scale.softmax_scale);
      wait_for_acc();
      store_probs(scores);
      if (corrected && iteration > tiles.first) rescale_acc(softmax.correction[0]);
      arch::fence_tensor_work_before_sync();
      arrive_in_leader(shared_.probs_ready);
    }
    softmax.finish(states, scale.softmax_scale);
  }

  HEEDFUL_DEVICE HalfRow load_scores() const {
    shared_.qk_done[scores_.index()].wait(scores_.phase());
    arch::fence_tensor_work_after_sync();
    __syncwarp();
    HalfRow scores;
#pragma unroll
    for (int column = 0; column < kHalfKeys; column += kVecColumns) {
      vec_at((scores_.index() * kHalfKeys) + column).load(scores.values + column);
    }
    return scores;
  }

  HEEDFUL_DEVICE void hide_invisible(HalfRow& scores, const core::WorkItem& item, int iteration) const {
    const core::KeyTile keys = half_of_tile(item, iteration, half());
    const int32_t position = rows_of_cta(call_).at(item, own_row()).position;
    const core::KeyRange seen = core::visible_keys(problem_.rules, position, item.len_k).window;
    const core::KeyRange columns{tile::tile_column<kHalfKeys>(max(seen.begin, keys.keys.begin), keys),
                                 tile::tile_column<kHalfKeys>(min(seen.end, keys.keys.end), keys)};
#pragma unroll
    for (int column = 0; column < kHalfKeys; ++column) {
      if (!columns.contains(column)) scores.values[column] = -core::kInfinity;
    }
  }

  HEEDFUL_DEVICE void store_probs(HalfRow& probs) const {
    constexpr int kChunkKeys = arch::kChunkBytes / Shared<kType>::kElementBytes;
    if constexpr (kProbFactor<kType> != 1.0F) probs.each([](float& prob, int) { prob *= kProbFactor<kType>; });
#pragma unroll
    for (int chunk = 0; chunk < kHalfKeys / kChunkKeys; ++chunk) {
      const auto stored = tile::StoredVec<kType, kChunkKeys>::of(probs.values + (chunk * kChunkKeys));
      arch::store_chunk(probs_address(own_row(), chunk), std::bit_cast<uint4>(stored));
    }
  }

  // Calls visit(first column, values times `factor`) for each vec of this thread's accumulator.
  template <class Visit>
  HEEDFUL_DEVICE void each_acc_vec(float factor, Visit visit) const {
#pragma unroll 1
    for (int column = 0; column < kHalfChannels; column += kVecColumns) {
      float acc[kVecColumns];
      __syncwarp();
      vec_at(kOutputColumn + column).load(acc);
#pragma unroll
      for (float& value : acc) value *= factor;
      visit(column, acc);
    }
  }

  HEEDFUL_DEVICE void rescale_acc(float factor) const {
    if (!__any_sync(arch::kAllLanes, factor != 1.0F)) return;
    each_acc_vec(factor, [&](int column, const float* acc) { vec_at(kOutputColumn + column).store(acc); });
    arch::wait_for_tensor_stores();
  }

  HEEDFUL_DEVICE void finish(const core::WorkItem& item, core::SoftmaxState state) const {
    wait_for_acc();  // by then every page has been checked, so `poisoned` is final
    const tile::Row row = rows_of_cta(call_).at(item, own_row());
    if (!__any_sync(arch::kAllLanes, row.live)) return;
    if (item.is_split()) return store_partial(item, row, state);
    const core::RowResult result = tile::finish_row(state, problem_, item, row);
    if (problem_.lse && half() == 0) tile::store_lse(result.lse, problem_, item, row);
    store_output(row.live ? problem_.out.row(item.rows.outer, row.out_token, row.head) : nullptr,
                 result.factor * tile::output_scale(problem_.scales, item) / kProbFactor<kType>);
  }

  // The thread's pieces all get one scale.
  HEEDFUL_DEVICE void store_partial(const core::WorkItem& item, const tile::Row& row, core::SoftmaxState state) const {
    float largest = 0.0F;
    each_acc_vec(1.0F / kProbFactor<kType>, [&](int, const float (&acc)[kVecColumns]) {
#pragma unroll
      for (const float value : acc) largest = fmaxf(largest, gpu::finite_magnitude(value));
    });
    const float scale = gpu::partial_scale(largest);
    std::byte* const target = gpu::partial_row<false>(call_, item, row);
    each_acc_vec(arch::reciprocal(scale) / kProbFactor<kType>, [&](int column, const float* acc) {
      constexpr int kRun = plan::Partials::kChannelMultiple;
#pragma unroll
      for (int first = 0; first < kVecColumns; first += kRun) {
        const int channel = (half() * kHalfChannels) + column + first;
        if (!row.live || channel >= problem_.shape.dim_v) return;
        for (int part = 0; part < 2 && channel % plan::kPieceChannels == 0; ++part) {
          gpu::store_piece_header(target, channel, part, state, scale, item.poisoned != 0);
        }
        float stored[kRun];
#pragma unroll
        for (int index = 0; index < kRun; ++index) stored[plan::Partials::place_of(index)] = acc[first + index];
        tile::store_vec<kRun>(target + call_.partials.channel_offset(channel), DType::kFloat16, stored);
      }
    });
    __syncwarp();
  }

  // A thread has a row, but neighbouring lanes should write neighbouring channels. So each vec of the accumulator
  // passes through the warp's rows of P's tile, which it fills exactly. `channels` is this thread's output row, or
  // null.
  HEEDFUL_DEVICE void store_output(void* channels, float factor) const {
    constexpr int kLaneChannels = arch::kChunkBytes / sizeof(float);
    constexpr int kRowLanes = kVecColumns / kLaneChannels;
    static_assert(kRowLanes == arch::kChunksPerPanelRow);
    const int own_vec = arch::lane() % kRowLanes;
    each_acc_vec(factor, [&](int column, const float* acc) {
#pragma unroll
      for (int vec = 0; vec < kRowLanes; ++vec) {
        const auto stored = tile::StoredVec<DType::kFloat32, kLaneChannels>::of(acc + (vec * kLaneChannels));
        arch::store_chunk(probs_address(own_row(), vec), std::bit_cast<uint4>(stored));
      }
      __syncwarp();
      const int vec = (((half() * kHalfChannels) + column) / kLaneChannels) + own_vec;
#pragma unroll 4
      for (int first = 0; first < arch::kWarpThreads; first += arch::kWarpThreads / kRowLanes) {
        const int row = first + (arch::lane() / kRowLanes);
        float values[kLaneChannels];
        std::bit_cast<tile::StoredVec<DType::kFloat32, kLaneChannels>>(
            arch::load_chunk(probs_address(first_row() + row, own_vec)))
            .read(values);
        const uintptr_t target = __shfl_sync(arch::kAllLanes, reinterpret_cast<uintptr_t>(channels), row);
        if (target != 0)
          tile::store_channels(reinterpret_cast<void*>(target), problem_.out.dtype, problem_.shape.dim_v, values,
                               vec * kLaneChannels);
      }
    });
    __syncwarp();
  }

  const gpu::Call& call_;
  const core::Problem& problem_;
  Shared<kType>& shared_;
  const uint32_t tensor_memory_;
  const int warp_;
  PipelineState<kScoreBuffers> scores_;
  PipelineState<1> probs_;
};

}  // namespace heedful::sm100
