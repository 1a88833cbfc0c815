// The MLA kernel's producer warpgroup. It uses TMA where it can, and otherwise each warp gathers 16 rows of every tile.
#pragma once

#include "cuda/pipeline/tma_boxes.cuh"
#include "cuda/sm90/mla/shared.cuh"

namespace heedful::sm90::mla {

template <Config kConfig>
class Producer {
 public:
  HEEDFUL_DEVICE Producer(const Parameters& parameters, Shared<kConfig>& shared, int warp)
      : parameters_(parameters), call_(parameters.call), problem_(call_.problem), shared_(shared), warp_(warp) {}

  // Gathering and TMA have separate loops, since each needs all of the producer's registers.
  HEEDFUL_DEVICE void run() {
    if (kConfig.fp8_cache || !arch::comes_first(!parameters_.gathers)) {
      each_tile([&](core::WorkItem& item, int iteration) { gather(item, keys_of(item, iteration)); });
      return arch::cp_async_wait_all();
    }
    Boxes boxes(has_ropes() ? parameters_.rope_map : parameters_.latent_map);
    each_tile([&](core::WorkItem& item, int iteration) {
      if (warp_ >= kTmaWarps) return;
      const bool in_copy = has_ropes() && plan::reads_key_copy(problem_);
      const auto keys = [&](int own_iteration) { return keys_of(item, own_iteration); };
      if (boxes.advance(iteration)) {
        gpu::poison(call_, item, boxes.look_up(problem_.batching, item, in_copy, iteration, item.tiles.count(), keys));
      }
      load_boxes(boxes, iteration);
    });
  }

 protected:
  using Buffers = Shared<kConfig>;
  using Boxes = TileBoxes<kTileKeys, arch::Reuse::kNever>;
  static constexpr int kWarpKeys = kTileKeys / kWarpgroupWarps;
  using Rows = tile::GatheredRows<kWarpKeys>;
  static constexpr int kFp8Keys = Fp8Stage<kConfig.latent>::kKeys;
  static constexpr int kElementBytes = kConfig.fp8_cache ? 1 : 2;

  static HEEDFUL_DEVICE core::KeyTile keys_of(const core::WorkItem& item, int iteration) {
    return item.tiles.window.at(iteration, kTileKeys);
  }
  static HEEDFUL_DEVICE bool is_late(int half) { return half == 1 && kConfig.halves % 2 != 0; }

  HEEDFUL_DEVICE bool has_ropes() const { return warp_ == kPvGroups; }
  HEEDFUL_DEVICE arch::Barrier& full(int half) const { return shared_.full[tile_.stage.index()][half]; }
  HEEDFUL_DEVICE arch::Barrier& own_barrier() const { return full(min(warp_, 1)); }
  HEEDFUL_DEVICE auto& half(int index) const { return shared_.halves[tile_.half(index)]; }
  HEEDFUL_DEVICE auto& ropes() const { return shared_.ropes[tile_.stage.index()]; }

  HEEDFUL_DEVICE auto own_fp8_stage() const { return fp8_.moved(warp_ * kWarpKeys / kFp8Keys); }

  HEEDFUL_DEVICE void wait_until_converted(int stages_back) const {
    const auto earlier = own_fp8_stage().moved(-stages_back).barrier;
    shared_.fp8_barriers[earlier.index()].empty.wait(earlier.phase());
  }

  // A late half (see Config::halves) reuses the first half's buffer of the oldest tile still in the pipeline. If that
  // is not free yet, a prefetch starts the read from DRAM.
  template <class Prefetch>
  HEEDFUL_DEVICE void wait_for_late_half(Prefetch prefetch) const {
    auto stage = tile_.stage;
    stage.advance();
    arch::Barrier& empty = shared_.empty[stage.index()][0];
    if (__all_sync(arch::kAllLanes, empty.has_completed(stage.phase() ^ 1U))) return;
    prefetch();
    empty.wait(stage.phase() ^ 1U);
  }

  template <class Load>
  HEEDFUL_DEVICE void each_tile(Load load) {
    shared_.items.each([&](core::WorkItem& item) {
      load_queries(item);
      tile_.advance();
      gpu::wait_for_cache(call_);
      for (int iteration = 0; iteration < arch::uniform(item.tiles.count()); ++iteration, tile_.advance())
        load(item, iteration);
    });
  }

  HEEDFUL_DEVICE void load_queries(const core::WorkItem& item) const {
    // Until the rows that it last gathered are converted, this warp may be two phases ahead of the 16-bit stages, which
    // their barriers could not tell.
    if constexpr (kConfig.fp8_cache) wait_until_converted(kTileKeys / kFp8Keys);
    if (warp_ < kTmaWarps || parameters_.gathers) shared_.wait_for_stage(tile_.stage);
    if (is_late(warp_)) wait_for_late_half([] {});
    if (arch::lane() == 0 && warp_ < kTmaWarps) {
      const RaggedTensorMap& map = has_ropes() ? parameters_.q_rope_map : parameters_.q_latent_map;
      const int panel_channels = core::is_fp8(problem_.q.dtype) ? arch::kPanelRowBytes : arch::kPanelRowBytes / 2;
      const int panels = has_ropes() ? 1 : Buffers::kHalfChannels / panel_channels;
      // Where there are no ropes, their map is the latents', and TMA gives zeros for channels past those.
      const bool loads_zeros = kConfig.listed && problem_.shape.dim == 0;
      const int32_t first_channel = has_ropes() && !loads_zeros ? 0 : warp_ * Buffers::kHalfChannels;
      const uint32_t destination = has_ropes() ? ropes().address() : half(warp_).address();
      // A stack's queries lie anywhere, so the QK warpgroup gathers them over a box of zeros.
      const RaggedCoordinates corner =
          map.coordinates({item.rows.outer, item.rows.start + item.first_query}, item.first_head, 0,
                          gpu::is_stack(item) ? 0 : min(item.len_q - item.first_query, map.box_tokens));
      own_barrier().arrive_expecting(panels * map.box_tokens * call_.packing().heads * arch::kPanelRowBytes);
#pragma unroll 1
      for (int panel = 0; panel < panels; ++panel) {
        arch::tma_load(destination + (panel * Buffers::Half::kPanelBytes), map.map,
                       panel_coordinates<kConfig.type>(corner, 0, first_channel + (panel * panel_channels)),
                       own_barrier(), arch::Reuse::kNever);
      }
    }
    if (arch::lane() < kPvGroups && warp_ == (kConfig.listed ? 0 : kTmaWarps) && parameters_.gathers) {
      // When gathering, `full` expects more arrivals than those of the TMA warps.
      full(arch::lane()).arrive(Buffers::full_arrivals(parameters_, 0) - (1 + arch::lane()));
    }
    __syncwarp();
  }

  HEEDFUL_DEVICE void load_boxes(const Boxes& boxes, int iteration) const {
    const int32_t first_channel = warp_ * Buffers::kHalfChannels;
    shared_.wait_for_stage(tile_.stage);
    // More than a tile in flight would only queue up, unfairly among the SMs, and delay every other read. In a cluster
    // that would be one tile for two CTAs, which is too little once an item is under way. Q does not count.
    if (iteration != 0 && (parameters_.cluster == 1 || iteration < kConfig.stages())) {
      const auto previous = tile_.stage.advanced((2 * kConfig.stages()) - 1);
      shared_.full[previous.index()][min(warp_, 1)].wait(previous.phase());
    }
    if (has_ropes()) return boxes.template load<kConfig.type>(ropes(), own_barrier(), 0, parameters_.cluster);
    if (is_late(warp_)) {
      wait_for_late_half(
          [&] { boxes.template prefetch<kConfig.type, typename Buffers::Half>(first_channel, parameters_.cluster); });
    }
    boxes.template load<kConfig.type>(half(warp_), own_barrier(), first_channel, parameters_.cluster);
  }

  HEEDFUL_DEVICE void gather(core::WorkItem& item, const core::KeyTile& keys) {
    const int first_row = warp_ * kWarpKeys;
    tile::prefetch_pages(problem_.batching, item, keys, first_row + (2 * kTileKeys));
    const Rows rows(problem_.batching, item, keys, first_row, false);
    gpu::poison(call_, item, rows.fault);
    const auto copy_ropes = [&]<class Tile>(Tile& tile, int row) {
      const Rows own = plan::reads_key_copy(problem_) ? Rows(problem_.batching, item, keys, first_row, true) : rows;
      own.template copy<Tile>(problem_.k, 0, {0, problem_.shape.dim * kElementBytes}, tile.address(row, 0),
                              arch::Reuse::kNever);
    };
    if constexpr (kConfig.fp8_cache) {
      const auto fp8_state = own_fp8_stage();
      auto& stage = shared_.fp8.at[fp8_state.stage()];
      wait_until_converted(Buffers::kFp8Stages);
      copy_half(rows, {first_row % kFp8Keys, kWarpKeys}, problem_.v, 0, stage.halves[0], arch::Reuse::kNever);
      copy_half(rows, {first_row % kFp8Keys, kWarpKeys}, problem_.v, 1, stage.halves[1], arch::Reuse::kNever);
      copy_ropes(stage.ropes, first_row % kFp8Keys);
      shared_.fp8_barriers[fp8_state.barrier.index()].full.arrive_after_cp_async();
      fp8_ = fp8_.moved(kTileKeys / kFp8Keys);
    } else {
      shared_.wait_for_stage(tile_.stage);
      gather_16_bit(
          rows, {first_row, kWarpKeys}, problem_.v, [&] { copy_ropes(ropes(), first_row); }, arch::Reuse::kNever);
    }
  }

  // The stage must be free. `own` are this warp's rows of it.
  template <int kKeys, class CopyRopes>
  HEEDFUL_DEVICE void gather_16_bit(const tile::GatheredRows<kKeys>& rows, core::TileRange own,
                                    const core::HeadTensor& latents, CopyRopes copy_ropes, arch::Reuse reuse) const {
    copy_half(rows, own, latents, 0, half(0), reuse);
    full(0).arrive_after_cp_async();
    copy_ropes();
    if (is_late(1))
      wait_for_late_half([&] {
        if (reuse == arch::Reuse::kNever) rows.prefetch(latents, 0, bytes_of(1));
      });
    copy_half(rows, own, latents, 1, half(1), reuse);
    full(1).arrive_after_cp_async();
  }

  HEEDFUL_DEVICE tile::ByteRange bytes_of(int half) const {
    return {half * Buffers::kHalfChannels * kElementBytes, problem_.shape.dim_v * kElementBytes};
  }

  template <int kKeys, class Tile>
  HEEDFUL_DEVICE void copy_half(const tile::GatheredRows<kKeys>& rows, core::TileRange own,
                                const core::HeadTensor& latents, int half, Tile& tile, arch::Reuse reuse) const {
    rows.template copy<Tile>(latents, 0, bytes_of(half), tile.address(own.first, 0), reuse, own.count);
  }

  const Parameters& parameters_;
  const gpu::Call& call_;
  const core::Problem& problem_;
  Buffers& shared_;
  const int warp_;
  TileState<kConfig> tile_;
  Fp8State<Buffers::kFp8Stages> fp8_;
};

}  // namespace heedful::sm90::mla
