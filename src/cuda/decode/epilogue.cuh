// The end of a decode item. Warps that have divided its keys merge their results, and its rows go to the output or to a
// partial.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/decode/attention.cuh"
#include "cuda/tile/merge.cuh"

namespace heedful::decode {

// All warps use this together, once none reads the queries or the stages.
template <Config kConfig>
class Epilogue {
 public:
  HEEDFUL_DEVICE Epilogue(const gpu::Call& call, const Shared<kConfig>& shared, const core::WorkItem& item,
                          Roles<kConfig> roles, int warp)
      : call_(call), shared_(shared), item_(item), roles_(roles), warp_(warp) {}

  HEEDFUL_DEVICE void run(Attention<kConfig>& attention) const {
    if constexpr (kConfig.channel_warps() == 1 && !kConfig.uses_wgmma) {
      if (arch::comes_first(roles_.key_warps() > 1)) return merge_key_warps(attention);
    }
    if (!attention.has_rows()) return;
#pragma unroll
    for (int m_tile = 0; m_tile < kConfig.m_tiles; ++m_tile) {
      if constexpr (kConfig.fp8_cache) tile::restore_channel_order(attention.acc[m_tile]);
      gpu::store_rows<kConfig.general(), kConfig.takes_stacks>(attention.acc[m_tile], attention.states[m_tile], call_,
                                                               item_, attention.rows_of(m_tile),
                                                               roles_.first_channel(warp_));
    }
  }

 private:
  using Vec = tile::MergedVec<gpu::kVecChannels>;
  static constexpr int kResultRows = Shared<kConfig>::kResultRows;
  static constexpr int kRowLanes = kConfig.warp_channels() / gpu::kVecChannels;
  static constexpr int kPieceLanes = core::min(kRowLanes, plan::kPieceChannels / gpu::kVecChannels);

  HEEDFUL_DEVICE void merge_key_warps(Attention<kConfig>& attention) const {
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      const int first_row = row * (kMTileRows / tile::kLaneRows);
      if (first_row < roles_.live_rows) {
        auto& result = shared_.results()[warp_][tile::row_in_warp(row) % kResultRows];
        if (tile::quad_lane() == 0) result.state = attention.states[0][row];
        tile::store_acc<kConfig.fp8_cache>(result.acc, attention.acc[0], row);
      }
      if (kResultRows == kMTileRows && row == 0) continue;
      __syncthreads();
      store_results(first_row / kResultRows * kResultRows);
      __syncthreads();
    }
  }

  // Takes each M tile's rows from `first_row` on.
  HEEDFUL_DEVICE void store_results(int first_row) const {
    const int channel = static_cast<int>(threadIdx.x % kRowLanes) * gpu::kVecChannels;
#pragma unroll 1
    for (int index = threadIdx.x / kRowLanes; index < kResultRows << roles_.log_row_warps;
         index += kThreads / kRowLanes) {
      const int row_warp = index / kResultRows;
      const int row = (row_warp * kMTileRows) + first_row + (index % kResultRows);
      if (!__any_sync(arch::kAllLanes, row < roles_.live_rows)) break;
      Vec vec = merged(row_warp, index % kResultRows, channel);
      store(vec, gpu::rows_from(call_, 0).at(item_, row), channel);
    }
  }

  HEEDFUL_DEVICE Vec merged(int row_warp, int row, int channel) const {
    const auto result_of = [&](int key_warp) -> auto& {
      return shared_.results()[(key_warp << roles_.log_row_warps) + row_warp][row];
    };
    Vec vec;
#pragma unroll
    for (int key_warp = 0; key_warp < kConfig.subtiles(); ++key_warp) {
      if (key_warp < roles_.key_warps())
        vec.state.row_max = fmaxf(vec.state.row_max, result_of(key_warp).state.row_max);
    }
#pragma unroll
    for (int key_warp = 0; key_warp < kConfig.subtiles(); ++key_warp) {
      if (key_warp >= roles_.key_warps()) break;
      float acc[gpu::kVecChannels];
      tile::load_vec<gpu::kVecChannels>(acc, result_of(key_warp).acc + channel, DType::kFloat32);
      vec.add_below(result_of(key_warp).state, acc);
    }
    return vec;
  }

  HEEDFUL_DEVICE void store(Vec& vec, const tile::Row& row, int channel) const {
    const core::Problem& problem = call_.problem;
    if (item_.poisoned != 0) vec.state.row_sum = core::kNaN;
    if (!arch::comes_first(item_.is_split())) {
      if (!row.live) return;
      const float scale = tile::output_scale(problem.scales, item_);
      return tile::OutputRow(problem, {item_.rows.outer, row.out_token}, row.head, scale).store(vec, channel);
    }
    float largest = 0.0F;
#pragma unroll
    for (const float value : vec.acc) largest = fmaxf(largest, gpu::finite_magnitude(value));
#pragma unroll
    for (int distance = 1; distance < kPieceLanes; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(arch::kAllLanes, largest, distance));
    }
    const int offset = call_.partials.channel_offset(channel);
    if (!row.live || offset >= call_.partials.row_bytes) return;
    const float scale = gpu::partial_scale(largest);
    std::byte* const target = gpu::partial_row<kConfig.takes_stacks>(call_, item_, row);
    if (const int lane = arch::lane() % kPieceLanes; lane < 2) {
      gpu::store_piece_header(target, channel, lane, vec.state, scale, false);
    }
    vec.scale(arch::reciprocal(scale));
    const int own = channel % plan::Partials::kChannelMultiple;
    auto* const sixteen = reinterpret_cast<uint16_t*>(target + offset) - own + plan::Partials::place_of(own);
#pragma unroll
    for (int index = 0; index < gpu::kVecChannels; index += 2) {
      *reinterpret_cast<uint32_t*>(sixteen + plan::Partials::place_of(index)) =
          arch::pack<DType::kFloat16>(vec.acc[index], vec.acc[index + 1]);
    }
  }

  const gpu::Call& call_;
  const Shared<kConfig>& shared_;
  const core::WorkItem& item_;
  const Roles<kConfig> roles_;
  const int warp_;
};

}  // namespace heedful::decode
