// The prefill kernel's shared memory, and the barriers through which its warps meet.
#pragma once

#include "core/softmax_state.hpp"
#include "cuda/pipeline/stages.cuh"
#include "cuda/pipeline/tma_boxes.cuh"
#include "cuda/sm90/prefill/config.hpp"
#include "cuda/tile/score_terms.cuh"
#include "plan/prefill_splits.hpp"
#include "plan/segments.hpp"

namespace heedful::sm90::prefill {

using arch::Barrier;
using arch::kWarpgroupWarps;
using core::DType;

// Every instruction that a consumer spends between items is time that the tensor core idles, so the scheduler works
// out what it can beforehand.
struct alignas(16) Item {
  int32_t tiles;           // 0 after the last item
  core::TileRange inner;   // tiles that skip the masking step, which in a plain kernel also applies the scale's factor
  int32_t has_plain_rows;  // each row that is stored is its sums times `out_factor` over its weights' total
  core::KeyRange first_window;
  tile::ScoreScale scale;
  float out_factor;
  plan::Segment segment;     // the others come just before and after it, in this block
  plan::PrefillSplit split;  // only a last segment is one
  bool is_stored[4];         // by consumer: false once it has left its rows to another part
  core::WorkItem work;
};

// The next item is drawn when the K loader has this many tiles left: enough to hide the scheduler's work and the trip
// to DRAM for Q. Drawing no earlier than needed is what makes longest-first end level.
inline constexpr int kNoticeTiles = 5;

template <Config kConfig>
using ItemState = PipelineState<kConfig.item_stages()>;

template <Config kConfig>
struct Shared {
  static constexpr int kKeyRowBytes = kConfig.dim * core::element_bytes(kConfig.score_type());
  static constexpr int kValueRowBytes = 2 * kConfig.dim_v;
  static constexpr int kQueryPanels = kKeyRowBytes / arch::kPanelRowBytes;
  static constexpr int kFp8Stages = 2;
  // Items need no barrier for their release. The scheduler runs one item ahead of the K loader, which is ahead of the
  // slowest consumer by the tiles in its rings, and one that waits for a stage. Those before that consumer's may be
  // still leaving. With a slot and a buffer for Q to spare, the scheduler may run two items ahead, and with
  // a slot for each it may work out several at once.
  static constexpr int kItemStages = kConfig.item_stages();
  static constexpr int kSpareStages =
      kItemStages - 3 - kConfig.output_lag() - kConfig.key_stages - (kConfig.converts_keys() ? kFp8Stages : 0);
  static_assert(kSpareStages >= (kConfig.max_items_at_once() > 1 ? kConfig.max_items_at_once() : 0));

  using QueryTile =
      arch::SwizzledTile<kMTileRows, core::max(kKeyRowBytes, kConfig.stages_output() ? kValueRowBytes : 0)>;
  using KeyTile = arch::SwizzledTile<kConfig.tile_keys, kKeyRowBytes>;
  using ValueTile = arch::SwizzledTile<kConfig.tile_keys, kValueRowBytes>;
  template <int kDim>
  using Fp8Tile = arch::SwizzledTile<kConfig.tile_keys, core::max(kDim, 128)>;  // FP8, as loaded

  QueryTile q[kConfig.query_buffers][kConfig.consumers];
  KeyTile k[kConfig.key_stages];
  ValueTile v[kConfig.value_stages];
  [[no_unique_address]] arch::Tiles<Fp8Tile<kConfig.dim>, kConfig.converts_keys() ? kFp8Stages : 0> fp8_k;
  [[no_unique_address]] arch::Tiles<Fp8Tile<kConfig.dim_v>, kConfig.converts_values() ? kFp8Stages : 0> fp8_v;

  // A loader arrives once, with the bytes. A warp that reads or widens arrives once, in both blocks of a pair.
  StageBarriers q_barriers[kConfig.query_buffers][kConfig.consumers];  // also hands the consumer its item
  StageBarriers k_barriers[kConfig.key_stages];
  StageBarriers v_barriers[kConfig.value_stages];
  StageBarriers fp8_k_barriers[kFp8Stages];
  StageBarriers fp8_v_barriers[kFp8Stages];
  Barrier rows_finished[kConfig.output_lag()]
                       [kConfig.consumers];  // consumer -> row warp: `states`, and a staged output
  core::SoftmaxState states[kConfig.output_lag()][kConfig.consumers][kMTileRows];

  Item items[kItemStages];
  core::Sequence sequences[kConfig.max_items_at_once()];  // these two are the scheduler's own, for want of registers
  bool bad_offsets;
  uint64_t start_times[kConfig.consumers];  // for gpu::SharedCounter::join
  int32_t drawn_index[kItemStages];
  Barrier item_wanted[kItemStages];     // K loader -> scheduler
  Barrier index_received[kItemStages];  // a pair's first scheduler -> its second, with drawn_index's bytes
  Barrier item_ready[kItemStages];      // scheduler -> the other helper warps

  HEEDFUL_DEVICE void init_barriers(int cluster) {
    const int readers = cluster * kConfig.consumers * kWarpgroupWarps;
    for (auto& buffer : q_barriers) {
      for (StageBarriers& barriers : buffer) barriers.init(1, kWarpgroupWarps);
    }
    for (StageBarriers& barriers : k_barriers) barriers.init(kConfig.converts_keys() ? kWarpgroupWarps : 1, readers);
    for (StageBarriers& barriers : v_barriers) barriers.init(kConfig.converts_values() ? kWarpgroupWarps : 1, readers);
    if constexpr (kConfig.converts_values()) {
      for (StageBarriers& barriers : fp8_k_barriers) barriers.init(1, kWarpgroupWarps);
      for (StageBarriers& barriers : fp8_v_barriers) barriers.init(1, kWarpgroupWarps);
    }
    for (auto& of_item : rows_finished) {
      for (Barrier& barrier : of_item) barrier.init(kWarpgroupWarps);
    }
    for (Barrier& barrier : item_wanted) barrier.init(1);
    for (Barrier& barrier : index_received) barrier.init(1);
    for (Barrier& barrier : item_ready) barrier.init(1);
  }
};

// A helper warp's way through the items that the scheduler publishes.
template <Config kConfig>
class ItemReader {
 public:
  // Null after the last.
  HEEDFUL_DEVICE const Item* next(Shared<kConfig>& shared) {
    shared.item_ready[cursor_.index()].wait(cursor_.phase());
    const Item& item = shared.items[cursor_.index()];
    cursor_.advance();
    return arch::uniform(item.tiles) == 0 ? nullptr : &item;
  }

 private:
  ItemState<kConfig> cursor_;
};

// General kernels go backwards, so that under ALiBi the highest scores come first and the reference need not move.
template <Config kConfig>
HEEDFUL_DEVICE int tile_of_iteration(int iteration, int tiles) {
  return kConfig.general ? tiles - 1 - iteration : iteration;
}

// The named barrier of a consumer's own warps. Those before it are for taking turns.
template <Config kConfig>
HEEDFUL_DEVICE int own_barrier(int consumer) {
  return 1 + kConfig.consumers + consumer;
}

// Which of an item's slabs a consumer of this block has.
template <Config kConfig>
HEEDFUL_DEVICE int m_tile_of(int consumer) {
  return (arch::cluster_rank() * kConfig.consumers) + consumer;
}

}  // namespace heedful::sm90::prefill
