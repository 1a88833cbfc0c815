// What the decode kernel's warps load together: an item's queries, and its tiles of K and V.
#pragma once

#include "cuda/common/queries.cuh"
#include "cuda/common/warp_gather.cuh"
#include "cuda/decode/attention.cuh"
#include "cuda/tile/row_exponent.cuh"

namespace heedful::decode {

template <Config kConfig>
class Loader {
 public:
  HEEDFUL_DEVICE Loader(const Parameters& parameters, const Shared<kConfig>& shared, const core::WorkItem& item,
                        int warp)
      : call_(parameters.call), problem_(call_.problem), shared_(shared), item_(item), warp_(warp) {}

  HEEDFUL_DEVICE void prefetch_start() const {
    tile::prefetch_pages(problem_.batching, item_, tile_at(item_, 0),
                         static_cast<int>(threadIdx.x) * kConfig.tile_keys() * 2 / kThreads);
  }

  // Whether this thread has met a bad page.
  HEEDFUL_DEVICE bool is_poisoned() const { return poisoned_; }

  HEEDFUL_DEVICE bool rescales_queries() const { return kConfig.fp8_cache && problem_.q.dtype == DType::kBFloat16; }

  HEEDFUL_DEVICE void load_queries(int rows) const {
    const DType stored = kConfig.fp8_cache ? problem_.q.dtype : kConfig.type;
    const DType type = rescales_queries() ? DType::kBFloat16 : kConfig.type;
    gpu::load_queries<kConfig.key_dim(), kThreads, false, kConfig.general(), kConfig.takes_stacks>(
        [&](int row, int byte) { return query_at(row, byte); }, rows, stored, type, call_, item_);
    if constexpr (kConfig.is_mla()) {
      gpu::load_queries<kConfig.dim, kThreads, true, true, kConfig.takes_stacks>(
          [&](int row, int byte) { return shared_.latent_queries().at(row, byte); }, rows, stored, type, call_, item_);
    }
  }

  // FP8 converts to FP16 in a quarter of the instructions that BF16 takes. So BF16 queries become FP16 in place, each
  // row scaled by a power of two.
  HEEDFUL_DEVICE void rescale_queries(int rows) const {
    constexpr int kRowThreads = kThreads / kMTileRows;
#pragma unroll 1
    for (int row = threadIdx.x / kRowThreads; row < rows; row += kMTileRows) {
      const auto each_chunk = [&](auto visit) {
        const int own = static_cast<int>(threadIdx.x % kRowThreads) * arch::kChunkBytes;
#pragma unroll
        for (int byte = 0; byte < 2 * kConfig.key_dim(); byte += kRowThreads * arch::kChunkBytes) {
          visit(*static_cast<uint4*>(query_at(row, byte + own)));
        }
#pragma unroll
        for (int byte = 0; kConfig.is_mla() && byte < 2 * kConfig.dim; byte += kRowThreads * arch::kChunkBytes) {
          visit(*static_cast<uint4*>(shared_.latent_queries().at(row, byte + own)));
        }
      };
      tile::RowExponent exponent;
      each_chunk([&](uint4 chunk) { exponent.include(chunk); });
#pragma unroll
      for (int distance = 1; distance < kRowThreads; distance *= 2) exponent.include_lane(arch::lane() ^ distance);
      each_chunk([&](uint4& chunk) { chunk = exponent.to_float16(chunk); });
      if (threadIdx.x % kRowThreads == 0) shared_.row_factors()[row] = exponent.undoing_factor();
    }
  }

  HEEDFUL_DEVICE void load_tile(int index, int stage) {
    const core::KeyTile keys = tile_at(item_, index);
    // Only a sequence of several blocks comes back to a tile later, since all groups read it at about the same time.
    const arch::Reuse reuse =
        item_.len_q > call_.tasks.tiling.block_queries ? arch::Reuse::kLikely : arch::Reuse::kNever;
    if (!load_in_runs(keys, stage, reuse)) gather(keys, stage, reuse);
    tile::prefetch_pages(problem_.batching, item_, keys,
                         kConfig.tile_keys() + (static_cast<int>(threadIdx.x) * kConfig.tile_keys() * 2 / kThreads));
  }

  // A thread calls this once its own copies have arrived. These tiles are used as they come.
  HEEDFUL_DEVICE void finish_tile(int /*stage*/) const {
    if constexpr (kConfig.uses_wgmma) arch::fence_async_proxy();
  }

  HEEDFUL_DEVICE void add_tile(Attention<kConfig>& attention, int index, int stage) const {
    const core::KeyTile keys = tile_at(item_, index);
    const bool is_inner = item_.inner.contains(index);
    attention.add_tile(keys, stage, [&](auto& scores, const tile::WarpRows& rows, const core::KeyTile& subtile, int) {
      attention.finish_scores(scores, rows, subtile, is_inner);
    });
  }

 protected:
  // With wgmma a tile takes so little time that the instructions of a gather would be two fifths of it.
  HEEDFUL_DEVICE bool load_in_runs(const core::KeyTile& keys, int stage, arch::Reuse reuse) const {
    if constexpr (kConfig.uses_wgmma) {
      using Runs = gpu::WarpRuns<kConfig.tile_keys(), kWarps>;
      if (!Runs::template suit<2 * kConfig.dim>(problem_, item_) || !keys.holds(kConfig.tile_keys() - 1)) return false;
      const Runs runs(problem_.batching, item_, keys.first_key, warp_);
      if (runs.has_bad_page()) return false;
      runs.copy(shared_.keys(stage), problem_.k, item_.kv_head, reuse);
      runs.copy(shared_.values(stage), problem_.v, item_.kv_head, reuse);
    }
    return kConfig.uses_wgmma;
  }

  HEEDFUL_DEVICE void gather(const core::KeyTile& keys, int stage, arch::Reuse reuse) {
    using Gather = gpu::WarpGather<kConfig.tile_keys(), kWarps, kConfig.element_bytes()>;
    const Gather values(call_, item_, keys, warp_, false);
    if (values.fault()) {
      gpu::record_fault(call_.errors, values.fault());
      poisoned_ = true;
    }
    const Gather own_keys =
        kConfig.general() && plan::reads_key_copy(problem_) ? Gather(call_, item_, keys, warp_, true) : values;
    own_keys.copy(shared_.keys(stage), problem_.k, item_.kv_head, problem_.shape.dim, reuse);
    values.copy(shared_.values(stage), problem_.v, item_.kv_head, problem_.shape.dim_v, reuse);
  }

  // Only a general kernel has sink tokens.
  static HEEDFUL_DEVICE core::KeyTile tile_at(const core::WorkItem& item, int index) {
    return kConfig.general() ? item.tiles.at(index, kConfig.tile_keys())
                             : item.tiles.window.at(index, kConfig.tile_keys());
  }

  HEEDFUL_DEVICE void* query_at(uint32_t row, int byte) const {
    return shared_.queries(row / kConfig.query_tile_rows()).at(row % kConfig.query_tile_rows(), byte);
  }

  const gpu::Call& call_;
  const core::Problem& problem_;
  const Shared<kConfig>& shared_;
  const core::WorkItem& item_;
  const int warp_;
  bool poisoned_ = false;
};

}  // namespace heedful::decode
