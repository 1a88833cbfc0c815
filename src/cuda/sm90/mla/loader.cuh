// The loader warpgroup. It uses the copy engine where it can, and otherwise each warp gathers 16 rows of every tile.
#pragma once

#include "cuda/pipeline/boxes.cuh"
#include "cuda/sm90/mla/shared.cuh"

namespace heedful::sm90::mla {

template <Config kConfig>
class Loader {
 public:
  HEEDFUL_DEVICE Loader(const Parameters& parameters, const gpu::DecodeCall& call, Shared<kConfig>& shared, int warp)
      : parameters_(parameters), call_(call), problem_(call_.problem), shared_(shared), warp_(warp) {}

  // Two loops, since each way of loading needs all the registers there are.
  HEEDFUL_DEVICE void run() {
    if (kConfig.fp8_cache || parameters_.gathers) {
      each_tile([&](gpu::DecodeItem& item, int turn) { gather(item, keys_of(item, turn)); });
      return arch::wait_for_copies();
    }
    Boxes boxes(has_ropes() ? parameters_.rope_map : parameters_.latent_map);
    each_tile([&](gpu::DecodeItem& item, int turn) {
      if (warp_ >= kBoxWarps) return;
      const bool in_copy = has_ropes() && plan::reads_key_copy(problem_);
      const auto keys = [&](int own_turn) { return keys_of(item, own_turn); };
      gpu::spoil(call_, item, boxes.advance(problem_.batching, item.work, in_copy, turn, item.tiles.count, keys));
      load_boxes(boxes, turn);
    });
  }

 private:
  using Buffers = Shared<kConfig>;
  using Boxes = TileBoxes<kTileKeys, arch::Reuse::kNever>;
  static constexpr int kWarpKeys = kTileKeys / kWarpgroupWarps;
  static constexpr int kNarrowKeys = NarrowStage<kConfig.latent>::kKeys;
  static constexpr int kElementBytes = kConfig.fp8_cache ? 1 : 2;

  static HEEDFUL_DEVICE core::KeyTile keys_of(const gpu::DecodeItem& item, int turn) {
    return item.work.tiles.window.at(item.tiles.first + turn, kTileKeys);
  }
  static HEEDFUL_DEVICE bool is_late(int half) { return half == 1 && kConfig.halves % 2 != 0; }

  HEEDFUL_DEVICE bool has_ropes() const { return warp_ == kSummers; }
  HEEDFUL_DEVICE arch::Barrier& loaded(int half) const { return shared_.loaded[tile_.stage.slot()][half]; }
  HEEDFUL_DEVICE arch::Barrier& own_barrier() const { return loaded(min(warp_, 1)); }
  HEEDFUL_DEVICE auto& half(int index) const { return shared_.halves[tile_.half(index)]; }
  HEEDFUL_DEVICE auto& ropes() const { return shared_.ropes[tile_.stage.slot()]; }

  HEEDFUL_DEVICE auto own_narrow_stage() const { return narrow_.moved(warp_ * kWarpKeys / kNarrowKeys); }

  HEEDFUL_DEVICE void wait_until_widened(int stages_back) const {
    const auto earlier = own_narrow_stage().moved(-stages_back).barrier;
    shared_.narrow_handovers[earlier.slot()].consumed.wait(earlier.parity());
  }

  // It takes over the first half of the oldest tile that is left. If that is not free yet, the trip to DRAM can start.
  template <class Prefetch>
  HEEDFUL_DEVICE void wait_for_late_half(Prefetch prefetch) const {
    auto stage = tile_.stage;
    stage.advance();
    arch::Barrier& consumed = shared_.consumed[stage.slot()][0];
    if (__all_sync(arch::kAllLanes, consumed.has_completed(stage.parity() ^ 1U))) return;
    prefetch();
    consumed.wait(stage.parity() ^ 1U);
  }

  template <class Load>
  HEEDFUL_DEVICE void each_tile(Load load) {
    for (ItemRing::Cursor cursor;; shared_.items.close(cursor)) {
      gpu::DecodeItem* const item = shared_.items.open(cursor);
      if (item == nullptr) return;
      load_queries(item->work);
      tile_.advance();
      arch::wait_for_earlier_kernels();
      for (int turn = 0; turn < arch::uniform(item->tiles.count); ++turn, tile_.advance()) load(*item, turn);
    }
  }

  HEEDFUL_DEVICE void load_queries(const core::WorkItem& item) const {
    // Until its last rows are widened, this warp may be two laps of the wide ring ahead, which no barrier could tell.
    if constexpr (kConfig.fp8_cache) wait_until_widened(kTileKeys / kNarrowKeys);
    if (warp_ < kBoxWarps || parameters_.gathers) shared_.wait_for_stage(tile_.stage);
    if (is_late(warp_)) wait_for_late_half([] {});
    if (arch::lane() == 0 && warp_ < kBoxWarps) {
      const RowMap& map = has_ropes() ? parameters_.q_rope_map : parameters_.q_latent_map;
      const int panel_channels = core::is_fp8(problem_.q.dtype) ? arch::kPanelRowBytes : arch::kPanelRowBytes / 2;
      const int panels = has_ropes() ? 1 : Buffers::kHalfChannels / panel_channels;
      const int32_t first_channel = has_ropes() ? 0 : warp_ * Buffers::kHalfChannels;
      const uint32_t destination = has_ropes() ? ropes().address() : half(warp_).address();
      const RowCorner corner = map.corner({item.rows.outer, item.rows.start + item.first_query}, item.first_head, 0,
                                          min(item.len_q - item.first_query, map.box_tokens));
      own_barrier().arrive_expecting(panels * map.box_tokens * call_.cut.packing.heads * arch::kPanelRowBytes);
#pragma unroll 1
      for (int panel = 0; panel < panels; ++panel) {
        arch::load_box(destination + (panel * Buffers::Half::kPanelBytes), map.map,
                       panel_corner<kConfig.type>(corner, 0, first_channel + (panel * panel_channels)), own_barrier());
      }
    } else if (arch::lane() < kSummers && warp_ == kBoxWarps && parameters_.gathers) {
      loaded(arch::lane()).arrive(Buffers::loaders(parameters_, 0) - (1 + arch::lane()));  // for all but the box warps
    }
    __syncwarp();
  }

  HEEDFUL_DEVICE void load_boxes(const Boxes& boxes, int turn) const {
    const int32_t first_channel = warp_ * Buffers::kHalfChannels;
    shared_.wait_for_stage(tile_.stage);
    // More than a tile in flight would only queue up, unfairly among the multiprocessors, and delay every other read.
    // A pair has one tile between two, which is too little once an item is under way. The queries do not count.
    if (turn != 0 && (parameters_.cluster == 1 || turn < kConfig.stages())) {
      const auto previous = tile_.stage.advanced((2 * kConfig.stages()) - 1);
      shared_.loaded[previous.slot()][min(warp_, 1)].wait(previous.parity());
    }
    if (has_ropes()) return boxes.template load<kConfig.type>(ropes(), own_barrier(), 0, parameters_.cluster);
    if (is_late(warp_)) {
      wait_for_late_half(
          [&] { boxes.template prefetch<kConfig.type, typename Buffers::Half>(first_channel, parameters_.cluster); });
    }
    boxes.template load<kConfig.type>(half(warp_), own_barrier(), first_channel, parameters_.cluster);
  }

  HEEDFUL_DEVICE void gather(gpu::DecodeItem& item, const core::KeyTile& keys) {
    using Rows = tile::GatheredRows<kWarpKeys>;
    const int first_row = warp_ * kWarpKeys;
    tile::prefetch_pages(problem_.batching, item.work, keys, first_row + (2 * kTileKeys));
    const Rows rows(problem_.batching, item.work, keys, first_row, false);
    gpu::spoil(call_, item, rows.fault);
    const auto bytes_of = [&](int index) {
      return tile::ByteRange{index * Buffers::kHalfChannels * kElementBytes, problem_.shape.dim_v * kElementBytes};
    };
    const auto copy_half = [&]<class Tile>(int index, Tile& tile, int row) {
      rows.template copy<Tile>(problem_.v, 0, bytes_of(index), tile.address(row, 0), arch::Reuse::kNever);
    };
    const auto copy_ropes = [&]<class Tile>(Tile& tile, int row) {
      const Rows own =
          plan::reads_key_copy(problem_) ? Rows(problem_.batching, item.work, keys, first_row, true) : rows;
      own.template copy<Tile>(problem_.k, 0, {0, problem_.shape.dim * kElementBytes}, tile.address(row, 0),
                              arch::Reuse::kNever);
    };
    if constexpr (kConfig.fp8_cache) {
      const auto cursor = own_narrow_stage();
      auto& stage = shared_.narrow.at[cursor.stage()];
      wait_until_widened(Buffers::kNarrowStages);
      copy_half(0, stage.halves[0], first_row % kNarrowKeys);
      copy_half(1, stage.halves[1], first_row % kNarrowKeys);
      copy_ropes(stage.ropes, first_row % kNarrowKeys);
      shared_.narrow_handovers[cursor.barrier.slot()].loaded.arrive_after_copies();
      narrow_ = narrow_.moved(kTileKeys / kNarrowKeys);
    } else {
      shared_.wait_for_stage(tile_.stage);
      copy_half(0, half(0), first_row);
      loaded(0).arrive_after_copies();
      copy_ropes(ropes(), first_row);
      if (is_late(1)) wait_for_late_half([&] { rows.prefetch(problem_.v, 0, bytes_of(1)); });
      copy_half(1, half(1), first_row);
      loaded(1).arrive_after_copies();
    }
  }

  const Parameters& parameters_;
  const gpu::DecodeCall& call_;
  const core::Problem& problem_;
  Buffers& shared_;
  const int warp_;
  TileCursor<kConfig> tile_;
  NarrowCursor<Buffers::kNarrowStages> narrow_;
};

}  // namespace heedful::sm90::mla
