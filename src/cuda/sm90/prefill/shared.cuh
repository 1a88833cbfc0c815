// The prefill kernel's shared memory, and the barriers through which its warps meet.
#pragma once

#include "core/softmax_state.hpp"
#include "cuda/pipeline/boxes.cuh"
#include "cuda/pipeline/ring.cuh"
#include "cuda/sm90/prefill/config.hpp"
#include "cuda/tile/score_terms.cuh"
#include "plan/prefill_parts.hpp"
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
  plan::Segment segment;   // the others come just before and after it, in this block
  plan::PrefillPart part;  // only a last segment is one
  bool is_stored[4];       // by consumer: false once it has left its rows to another part
  core::WorkItem work;
};

// The next item is drawn when the K loader has this many tiles left: enough to hide the scheduler's work and the trip
// to DRAM for Q. Drawing no earlier than needed is what makes longest-first end level.
inline constexpr int kNoticeTiles = 5;

template <Config kConfig>
using ItemCursor = RingCursor<kConfig.item_slots()>;

template <Config kConfig>
struct Shared {
  static constexpr int kKeyRowBytes = kConfig.dim * core::element_bytes(kConfig.score_type());
  static constexpr int kValueRowBytes = 2 * kConfig.dim_v;
  static constexpr int kQueryPanels = kKeyRowBytes / arch::kPanelRowBytes;
  static constexpr int kNarrowStages = 2;
  // Items need no barrier for their release. The scheduler runs one item ahead of the K loader, which is ahead of the
  // slowest consumer by the tiles in its rings, and one that waits for a stage. Those before that consumer's may be
  // still leaving. With a slot and a buffer for Q to spare, the scheduler may run two items ahead, and with
  // a slot for each it may work out several at once.
  static constexpr int kItemSlots = kConfig.item_slots();
  static constexpr int kSpareSlots =
      kItemSlots - 3 - kConfig.output_lag() - kConfig.key_stages - (kConfig.widens_keys() ? kNarrowStages : 0);
  static_assert(kSpareSlots >= (kConfig.most_items_at_once() > 1 ? kConfig.most_items_at_once() : 0));

  using QueryTile =
      arch::SwizzledTile<kSlabRows, core::max(kKeyRowBytes, kConfig.stages_output() ? kValueRowBytes : 0)>;
  using KeyTile = arch::SwizzledTile<kConfig.tile_keys, kKeyRowBytes>;
  using ValueTile = arch::SwizzledTile<kConfig.tile_keys, kValueRowBytes>;
  template <int kDim>
  using NarrowTile = arch::SwizzledTile<kConfig.tile_keys, core::max(kDim, 128)>;  // FP8, as loaded

  QueryTile q[kConfig.query_buffers][kConfig.consumers];
  KeyTile k[kConfig.key_stages];
  ValueTile v[kConfig.value_stages];
  [[no_unique_address]] arch::Tiles<NarrowTile<kConfig.dim>, kConfig.widens_keys() ? kNarrowStages : 0> narrow_k;
  [[no_unique_address]] arch::Tiles<NarrowTile<kConfig.dim_v>, kConfig.widens_values() ? kNarrowStages : 0> narrow_v;

  // A loader arrives once, with the bytes. A warp that reads or widens arrives once, in both blocks of a pair.
  Handover q_handover[kConfig.query_buffers][kConfig.consumers];  // also hands the consumer its item
  Handover k_handover[kConfig.key_stages];
  Handover v_handover[kConfig.value_stages];
  Handover narrow_k_handover[kNarrowStages];
  Handover narrow_v_handover[kNarrowStages];
  Barrier rows_finished[kConfig.output_lag()]
                       [kConfig.consumers];  // consumer -> row warp: `states`, and a staged output
  core::SoftmaxState states[kConfig.output_lag()][kConfig.consumers][kSlabRows];

  Item items[kItemSlots];
  core::Sequence sequences[kConfig.most_items_at_once()];  // these two are the scheduler's own, for want of registers
  bool bad_offsets;
  uint64_t start_times[kConfig.consumers];  // for gpu::SharedCounter::join
  int32_t drawn_index[kItemSlots];
  Barrier item_wanted[kItemSlots];     // K loader -> scheduler
  Barrier index_received[kItemSlots];  // a pair's first scheduler -> its second, with drawn_index's bytes
  Barrier item_ready[kItemSlots];      // scheduler -> the other helper warps

  HEEDFUL_DEVICE void init_barriers(int cluster) {
    const int readers = cluster * kConfig.consumers * kWarpgroupWarps;
    for (auto& buffer : q_handover) {
      for (Handover& handover : buffer) handover.init(1, kWarpgroupWarps);
    }
    for (Handover& handover : k_handover) handover.init(kConfig.widens_keys() ? kWarpgroupWarps : 1, readers);
    for (Handover& handover : v_handover) handover.init(kConfig.widens_values() ? kWarpgroupWarps : 1, readers);
    if constexpr (kConfig.widens_values()) {
      for (Handover& handover : narrow_k_handover) handover.init(1, kWarpgroupWarps);
      for (Handover& handover : narrow_v_handover) handover.init(1, kWarpgroupWarps);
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
    shared.item_ready[cursor_.slot()].wait(cursor_.parity());
    const Item& item = shared.items[cursor_.slot()];
    cursor_.advance();
    return arch::uniform(item.tiles) == 0 ? nullptr : &item;
  }

 private:
  ItemCursor<kConfig> cursor_;
};

// General kernels go backwards, so that under ALiBi the highest scores come first and the reference need not move.
template <Config kConfig>
HEEDFUL_DEVICE int tile_in_turn(int turn, int tiles) {
  return kConfig.general ? tiles - 1 - turn : turn;
}

// The named barrier of a consumer's own warps. Those before it are for taking turns.
template <Config kConfig>
HEEDFUL_DEVICE int own_barrier(int consumer) {
  return 1 + kConfig.consumers + consumer;
}

// Which of an item's slabs a consumer of this block has.
template <Config kConfig>
HEEDFUL_DEVICE int slab_of(int consumer) {
  return (arch::cluster_rank() * kConfig.consumers) + consumer;
}

}  // namespace heedful::sm90::prefill
