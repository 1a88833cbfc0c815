// The prefill kernel's shared memory and barriers.
#pragma once

#include "cuda/common/visited_tiles.cuh"
#include "cuda/pipeline/stages.cuh"
#include "cuda/pipeline/tma_boxes.cuh"
#include "cuda/sm90/prefill/config.hpp"
#include "cuda/sparse/found_keys.cuh"
#include "cuda/tile/score_terms.cuh"
#include "plan/segments.hpp"

namespace heedful::sm90::prefill {

using arch::Barrier;
using arch::kWarpgroupWarps;
using core::DType;

// Every instruction that a consumer spends between items is time that the tensor core idles, so the scheduler works
// out what it can beforehand.
struct alignas(16) Item {
  int32_t tiles;          // 0 after the last item
  core::TileRange inner;  // these tiles skip masking, which in a plain kernel also applies the scale's factor
  tile::ScoreScale scale;
  float out_factor;
  plan::Segment segment;  // the same rows' other segments are the adjacent items of this CTA
  core::WorkItem work;
};

struct ListedItem : Item {
  sparse::ListedPass pass;
  int32_t next_pass;  // the query at which the same scheduled item goes on, or 0
};

template <Config kConfig>
using ItemOf = std::conditional_t<kConfig.listed, ListedItem, gpu::ItemOf<Item, kConfig.sparse>>;

// The scheduler takes the next item when the K producer has this many tiles left: enough to hide the scheduler's work
// and Q's DRAM latency. Taking it no earlier is what lets the longest-first order end all CTAs together.
inline constexpr int kLookaheadTiles = 5;

inline constexpr int kListingWarps = 2;  // for each of the look-ups, K and V

template <Config kConfig>
using ItemState = PipelineState<kConfig.item_stages()>;

template <Config kConfig>
struct Shared {
  static constexpr int kKeyRowBytes =
      core::round_up(kConfig.dim * core::element_bytes(kConfig.score_type()), arch::kPanelRowBytes);
  static constexpr int kValueRowBytes = core::round_up(2 * kConfig.dim_v, arch::kPanelRowBytes);
  static constexpr int kQueryPanels = kKeyRowBytes / arch::kPanelRowBytes;
  static constexpr int kFp8Stages = 2;
  // Item stages need no `empty` barrier, because there are enough of them. The scheduler runs one item ahead of the K
  // producer. That is ahead of the slowest consumer by the tiles in its stages, and one that waits for a stage. The
  // items before that consumer's may still be being stored. With an item stage and a Q buffer to spare, the scheduler
  // may run two items ahead, and with a spare stage for each it may work out several items at once.
  static constexpr int kItemStages = kConfig.item_stages();
  static constexpr int kSpareStages =
      kItemStages - 3 - kConfig.output_lag() - kConfig.key_stages - (kConfig.converts_keys() ? kFp8Stages : 0);
  static_assert(kSpareStages >= 0);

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

  // A producer arrives once, with the byte count. A warp that reads or converts arrives once in each CTA of a cluster.
  StageBarriers q_barriers[kConfig.query_buffers][kConfig.consumers];  // also hands the consumer its item
  StageBarriers k_barriers[kConfig.key_stages];
  StageBarriers v_barriers[kConfig.value_stages];
  StageBarriers fp8_k_barriers[kFp8Stages];
  StageBarriers fp8_v_barriers[kFp8Stages];
  // A consumer tells the epilogue warp here that `states`, and any staged output, are ready.
  Barrier rows_finished[kConfig.output_lag()][kConfig.consumers];
  core::SoftmaxState states[kConfig.output_lag()][kConfig.consumers][kMTileRows];

  ItemOf<kConfig> items[kItemStages];
  [[no_unique_address]] arch::Tiles<sparse::FoundKeys<kConfig.tile_keys>, kConfig.listed ? 1 : 0> found;
  gpu::QueueCursor cursor;  // private to the scheduler, which has no registers for it
  int32_t next_index[kItemStages];
  Barrier item_wanted[kItemStages];     // K producer -> scheduler
  Barrier index_received[kItemStages];  // a cluster's first scheduler -> its second, with `next_index`
  Barrier item_ready[kItemStages];      // scheduler -> the other warps of the producer warpgroups

  // One lane of each of kWarps calls this. A warp initialises one barrier at a time, whatever its lanes ask for.
  template <int kWarps>
  HEEDFUL_DEVICE void init_barriers(int own, int cluster) {
    static_assert(kWarps >= kConfig.query_buffers * kConfig.consumers);
    const int readers = cluster * kConfig.consumers * kWarpgroupWarps;
    const int consumer = own % kConfig.consumers;
    const int buffer = own / kConfig.consumers;
    if (buffer < kConfig.query_buffers) q_barriers[buffer][consumer].init(1, kWarpgroupWarps);
    if (buffer < kConfig.output_lag()) rows_finished[buffer][consumer].init(kWarpgroupWarps);
    const auto writers = [](bool converts) { return converts ? kWarpgroupWarps : kConfig.listed ? kListingWarps : 1; };
    if (own < kConfig.key_stages) k_barriers[own].init(writers(kConfig.converts_keys()), readers);
    if (own < kConfig.value_stages) v_barriers[own].init(writers(kConfig.converts_values()), readers);
    if (kConfig.converts_values() && own < kFp8Stages) {
      fp8_k_barriers[own].init(1, kWarpgroupWarps);
      fp8_v_barriers[own].init(1, kWarpgroupWarps);
    }
    if constexpr (kConfig.listed) {
      if (own == 0) found.at->init(kListingWarps, 2 * kListingWarps);
    }
#pragma unroll 1
    for (int stage = kWarps - 1 - own; stage < kItemStages; stage += kWarps) {
      item_wanted[stage].init(1);
      index_received[stage].init(1);
      item_ready[stage].init(1);
    }
    arch::publish_barriers();
  }
};

// Waits for the previous kernel, and returns whether this one has work. A sparse kernel knows that before it starts.
template <Config kConfig>
HEEDFUL_DEVICE bool wait_for_work(const gpu::Call& call) {
  arch::pdl_wait();
  return kConfig.sparse || kConfig.listed || !gpu::is_void(call);
}

// Reads the scheduler's items in order, for a warp of a producer warpgroup.
template <Config kConfig>
class ItemReader {
 public:
  // Returns null after the last item.
  HEEDFUL_DEVICE ItemOf<kConfig>* next(Shared<kConfig>& shared) {
    shared.item_ready[state_.index()].wait(state_.phase());
    ItemOf<kConfig>& item = shared.items[state_.index()];
    state_.advance();
    return arch::uniform(item.tiles) == 0 ? nullptr : &item;
  }

 private:
  ItemState<kConfig> state_;
};

// General kernels take the tiles backwards, so that under ALiBi the highest scores come first and `row_max` stays put.
template <Config kConfig>
HEEDFUL_DEVICE int tile_of_iteration(int iteration, int tiles) {
  return kConfig.general ? tiles - 1 - iteration : iteration;
}

// A warp zeroes the channels that trimmed boxes leave out of so many rows, which continue through an array of tiles.
template <Config kConfig, int kTileRows, class Tile>
HEEDFUL_DEVICE void clear_trimmed_channels(Tile* tiles, int rows, const LastPanel& last) {
  constexpr int kFirst = (Tile::kPanels - 1) * arch::kChunksPerPanelRow;
  constexpr int kEnd = 2 * kConfig.dim / arch::kChunkBytes;
  if (kFirst + last.chunks == kEnd) return;
#pragma unroll 1
  for (int chunk = kFirst + last.chunks; chunk < kEnd; ++chunk) {
#pragma unroll 2
    for (uint32_t row = arch::lane(); row < rows; row += arch::kWarpThreads)
      arch::store_chunk(tiles[row / kTileRows].address(row % kTileRows, chunk), {});
  }
  arch::fence_async_proxy();
  __syncwarp();
}

// Returns the named barrier of one consumer's warps. The lower numbers are for ping-pong.
template <Config kConfig>
HEEDFUL_DEVICE int own_barrier(int consumer) {
  return 1 + kConfig.consumers + consumer;
}

// Returns which of an item's M tiles a consumer of this CTA has. They alternate between a cluster's CTAs, so that both
// save time where the last have no query.
HEEDFUL_DEVICE int m_tile_of(const Parameters& parameters, int consumer) {
  return (consumer * parameters.cluster) + arch::cluster_rank();
}

HEEDFUL_DEVICE bool has_queries(const Parameters& parameters, const core::WorkItem& item, int consumer) {
  return m_tile_of(parameters, consumer) * parameters.call.packing().queries < item.len_q - item.first_query;
}

// Returns the coordinates of the rows of a consumer that has queries, in Q or in the output.
HEEDFUL_DEVICE RaggedCoordinates rows_box(const Parameters& parameters, const RaggedTensorMap& map,
                                          const core::WorkItem& item, int consumer) {
  const int32_t queries = parameters.call.packing().queries;
  const int32_t before = m_tile_of(parameters, consumer) * queries;
  const int32_t count = min(item.len_q - item.first_query - before, queries);
  return map.coordinates({item.rows.outer, item.rows.start + item.first_query + before}, item.first_head, 0, count);
}

}  // namespace heedful::sm90::prefill
