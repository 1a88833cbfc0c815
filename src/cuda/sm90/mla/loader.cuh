// The loader warpgroup. It uses the copy engine where it can, and otherwise each warp gathers its share of the rows.
#pragma once

#include "cuda/sm90/boxes.cuh"
#include "cuda/sm90/mla/shared.cuh"
#include "cuda/tile/widen.cuh"

namespace heedful::sm90::mla {

template <Config kConfig>
class Loader {
 public:
  HEEDFUL_DEVICE Loader(const Parameters& parameters, Shared<kConfig>& shared, int warp)
      : parameters_(parameters), call_(parameters.call), problem_(call_.problem), shared_(shared), warp_(warp) {}

  HEEDFUL_DEVICE void run() {
    TileBoxes<kTileKeys> boxes(warp_ == kSummers ? parameters_.rope_map : parameters_.latent_map);
    for (ItemRing::Cursor cursor;; shared_.items.close(cursor)) {
      gpu::DecodeItem* const item = shared_.items.open(cursor);
      if (item == nullptr) return arch::wait_for_copies();
      load_queries(item->work);
      arch::wait_for_earlier_kernels();
      for (int turn = 0; turn < arch::uniform(item->tiles.count); ++turn) load(*item, turn, boxes);
      if constexpr (kConfig.fp8_cache) drain();
    }
  }

 private:
  using Buffers = Shared<kConfig>;
  using Narrow = NarrowStage<kConfig.latent>;
  static constexpr int kNarrowStages = core::max(kConfig.narrow_stages, 1);

  HEEDFUL_DEVICE arch::Barrier& loaded() const { return shared_.loaded[tile_.stage.slot()]; }
  HEEDFUL_DEVICE auto& half(int index) const { return shared_.halves[tile_.half(index)]; }
  HEEDFUL_DEVICE auto& ropes() const { return shared_.ropes[tile_.stage.slot()]; }
  static HEEDFUL_DEVICE bool is_late(int half) { return half == 1 && kConfig.halves % 2 != 0; }

  // Frees the stage's barriers, its rotary parts, and any half that is not late.
  HEEDFUL_DEVICE void wait_for_stage() const {
    for (arch::Barrier& consumed : shared_.consumed[tile_.stage.slot()]) consumed.wait(tile_.stage.parity() ^ 1U);
  }

  // It takes over the first half of the oldest tile that is left.
  HEEDFUL_DEVICE void wait_for_late_half() const {
    auto stage = tile_.stage;
    stage.advance();
    shared_.consumed[stage.slot()][0].wait(stage.parity() ^ 1U);
  }

  HEEDFUL_DEVICE void load_queries(const core::WorkItem& item) {
    const core::RowPacking& packing = call_.cut.packing;
    const bool loads = warp_ < kBoxWarps && arch::lane() == 0;
    if (warp_ < kBoxWarps || parameters_.gathers) wait_for_stage();
    if (is_late(warp_)) wait_for_late_half();
    if (loads) {
      const bool has_ropes = warp_ == kSummers;
      const RowMap& map = has_ropes ? parameters_.q_rope_map : parameters_.q_latent_map;
      const int element_bytes = core::element_bytes(problem_.q.dtype);
      const int panels = has_ropes ? 1 : Buffers::kHalfChannels * element_bytes / arch::kPanelRowBytes;
      const RowCorner corner = map.corner({item.rows.outer, item.rows.start + item.first_query}, item.first_head, 0,
                                          min(item.len_q - item.first_query, packing.queries));
      loaded().arrive_expecting(panels * packing.queries * packing.heads * arch::kPanelRowBytes);
#pragma unroll 1
      for (int panel = 0; panel < panels; ++panel) {
        const int32_t channel =
            has_ropes ? 0 : (warp_ * Buffers::kHalfChannels) + (panel * arch::kPanelRowBytes / element_bytes);
        arch::load_box((has_ropes ? ropes().address() : half(warp_).address()) + (panel * Buffers::Half::kPanelBytes),
                       map.map, panel_corner<kConfig.type>(corner, 0, channel), loaded());
      }
    } else if (parameters_.gathers) {
      loaded().arrive();
    }
    __syncwarp();
    tile_.advance();
  }

  HEEDFUL_DEVICE void load(gpu::DecodeItem& item, int turn, TileBoxes<kTileKeys>& boxes) {
    const auto keys_of = [&](int index) { return item.work.tiles.window.at(item.tiles.first + index, kTileKeys); };
    if constexpr (kConfig.fp8_cache) {
#pragma unroll 1
      for (int first_row = 0; first_row < kTileKeys; first_row += Narrow::kKeys) {
        Narrow& narrow = shared_.narrow.at[(oldest_ + pending_) % kNarrowStages];
        gather<Narrow::kKeys>(item, keys_of(turn), first_row, narrow.ropes,
                              [&](int index) -> auto& { return narrow.halves[index]; });
        arch::end_group_of_copies();
        if (++pending_ < kNarrowStages) continue;
        arch::wait_for_groups_of_copies<kNarrowStages - 1>();
        widen_oldest();
      }
    } else {
      if (parameters_.gathers) {
        gather<kTileKeys>(item, keys_of(turn), 0, ropes(), [&](int index) -> auto& { return half(index); });
        loaded().arrive_after_copies();
      } else if (warp_ < kBoxWarps) {
        const bool in_copy = warp_ == kSummers && plan::reads_key_copy(problem_);
        gpu::spoil(call_, item, boxes.advance(problem_.batching, item.work, in_copy, turn, item.tiles.count, keys_of));
        load_boxes(boxes);
      }
      tile_.advance();
    }
  }

  HEEDFUL_DEVICE void drain() {
    arch::wait_for_copies();
    while (pending_ > 0) widen_oldest();
  }

  HEEDFUL_DEVICE void load_boxes(const TileBoxes<kTileKeys>& boxes) const {
    const int32_t first_channel = warp_ * Buffers::kHalfChannels;
    wait_for_stage();
    if (warp_ == kSummers) return boxes.template load<kConfig.type>(ropes(), loaded(), 0, parameters_.cluster);
    if (is_late(warp_)) {
      boxes.template prefetch<kConfig.type, typename Buffers::Half>(first_channel, parameters_.cluster);
      wait_for_late_half();
    }
    boxes.template load<kConfig.type>(half(warp_), loaded(), first_channel, parameters_.cluster);
  }

  // kKeys rows of a tile from `first_row` on, into buffers of that many rows.
  template <int kKeys, class Ropes, class HalfOf>
  HEEDFUL_DEVICE void gather(gpu::DecodeItem& item, const core::KeyTile& keys, int first_row, Ropes& rope_tile,
                             HalfOf half_of) const {
    using Half = std::remove_reference_t<decltype(half_of(0))>;
    constexpr int kElementBytes = kConfig.fp8_cache ? 1 : 2;
    constexpr int kWarpKeys = kKeys / kWarpgroupWarps;
    const int own_row = warp_ * kWarpKeys;
    tile::prefetch_pages(problem_.batching, item.work, keys, first_row + own_row + (2 * kTileKeys));
    tile::GatheredRows<kWarpKeys> rows(problem_.batching, item.work, keys, first_row + own_row, false);
    gpu::spoil(call_, item, rows.fault);
    const auto copy_half = [&](int index) {
      const tile::ByteRange bytes{index * Buffers::kHalfChannels * kElementBytes, problem_.shape.dim_v * kElementBytes};
      rows.template copy<Half>(problem_.v, 0, bytes, half_of(index).address(own_row, 0));
    };
    if (!kConfig.fp8_cache) wait_for_stage();
    copy_half(0);
    const auto rope_rows = plan::reads_key_copy(problem_)
                               ? decltype(rows){problem_.batching, item.work, keys, first_row + own_row, true}
                               : rows;
    rope_rows.template copy<Ropes>(problem_.k, 0, {0, problem_.shape.dim * kElementBytes},
                                   rope_tile.address(own_row, 0));
    if (is_late(1)) {
      rows.prefetch(problem_.v, 0, {Buffers::kHalfChannels * kElementBytes, problem_.shape.dim_v * kElementBytes});
      wait_for_late_half();
    }
    copy_half(1);
  }

  // A warp widens the rows that it gathered, so the warps never wait for each other.
  HEEDFUL_DEVICE void widen_oldest() {
    constexpr int kWarpKeys = Narrow::kKeys / kWarpgroupWarps;
    constexpr int kRowLanes = arch::kWarpThreads / kWarpKeys;
    static_assert(kConfig.halves % 2 == 0);
    const Narrow& from = shared_.narrow.at[oldest_ % kNarrowStages];
    const bool ends_tile = oldest_ % 2 != 0;
    wait_for_stage();
    __syncwarp();
    const int row = arch::uniform(warp_ * kWarpKeys) + (arch::lane() % kWarpKeys);
    const int wide_row = row + (ends_tile ? Narrow::kKeys : 0);
    const int turn = arch::lane() / kWarpKeys;
    arch::with_fp8_type(problem_.v.dtype, [&]<DType kFrom>() {
#pragma unroll
      for (int index = 0; index < kSummers; ++index) {
        tile::widen_row<kFrom, kConfig.type, kRowLanes, 2>(from.halves[index], row, half(index), wide_row, turn);
      }
      tile::widen_row<kFrom, kConfig.type, kRowLanes, 1>(from.ropes, row, ropes(), wide_row, turn);
    });
    __syncwarp();
    oldest_ = (oldest_ + 1) % (2 * kNarrowStages);
    --pending_;
    if (!ends_tile) return;
    loaded().arrive();
    tile_.advance();
  }

  const Parameters& parameters_;
  const gpu::DecodeCall& call_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  const int warp_;
  TileCursor<kConfig> tile_;
  uint32_t oldest_ = 0;  // these two count narrow stages that are not yet widened
  int pending_ = 0;
};

}  // namespace heedful::sm90::mla
