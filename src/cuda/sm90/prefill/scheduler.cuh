// The prefill kernel's tile scheduler: a warp that takes items from the queue, and describes each for the other warps.
#pragma once

#include "cuda/sm90/prefill/shared.cuh"
#include "cuda/tile/output.cuh"

namespace heedful::sm90::prefill {

template <Config kConfig>
class Scheduler {
 public:
  HEEDFUL_DEVICE Scheduler(const Parameters& parameters, Shared<kConfig>& shared)
      : parameters_(parameters),
        call_(parameters.call),
        problem_(call_.problem),
        shared_(shared),
        cursor_(shared.cursor) {}

  // This warp starts on its first item while the barriers are being initialised, and calls await_barriers() after that.
  template <class AwaitBarriers>
  HEEDFUL_DEVICE void run(AwaitBarriers await_barriers) {
    // With nothing to read, the first item is ready by the time the previous kernel ends.
    const core::Scales& scales = problem_.scales;
    if (kSkipsKeys || gpu::items_read_memory(call_) || scales.q.table || scales.k.table || scales.v.table ||
        scales.out.table) {
      arch::pdl_wait();
    }
    if (arch::lane() == 0) cursor_.template read<kSkipsKeys>(call_);
    if constexpr (kConfig.listed) {
      if (arch::lane() < kConfig.item_stages()) shared_.items[arch::lane()].pass.forget_sequence();
    }
    __syncwarp();
    int32_t round = 0;
    int32_t pass = 0;
    int32_t segment = 0;
    int32_t drawn = cursor_.queue.dealt(cluster(), 0);
    for (bool is_first = true;; is_first = false, state_.advance()) {
      const int32_t index = cursor_.draws() ? drawn : cursor_.queue.dealt(cluster(), round + arch::lane());
      const bool describes = arch::lane() < (cursor_.deals_ahead() ? kAtOnce : 1) && index < cursor_.items();
      const uint32_t stage = state_.advanced(arch::lane() % kAtOnce).index();
      if constexpr (kConfig.sparse) {
        if (__any_sync(arch::kAllLanes, describes)) describe_visited(arch::uniform(index), segment);
      } else if constexpr (kConfig.listed) {
        if (__any_sync(arch::kAllLanes, describes)) describe_listed(arch::uniform(index), pass, segment);
      } else if (describes) {
        make_item(shared_.items[stage], index);
        describe(shared_.items[stage], segment);
      }
      const int count = __popc(__ballot_sync(arch::kAllLanes, describes));
      if (is_first) await_barriers();
      if (count == 0) break;
      if (describes) shared_.item_ready[stage].arrive();
      __syncwarp();
      state_ = state_.advanced(count - 1);
      segment = arch::uniform(item().segment.is_last ? 0 : segment + 1);
      if constexpr (kConfig.listed) {
        if (segment == 0) pass = arch::uniform(item().next_pass);
      }
      if (segment == 0 && pass == 0) round += count;
      if (is_first && call_.is_void != nullptr && !wait_for_work<kConfig>(call_)) return;
      if (is_first && cursor_.draws() && arch::cluster_rank() == 0) {
        arch::pdl_wait();
        if (arch::lane() == 0) cursor_.join(call_);
        __syncwarp();
      }
      wait_until_wanted();
      if (cursor_.draws()) drawn = draw(drawn, segment != 0 || pass != 0);
    }
    if (arch::lane() == 0) {
      item().tiles = 0;
      shared_.item_ready[state_.index()].arrive();
    }
  }

 private:
  static constexpr bool kSkipsKeys = kConfig.sparse || kConfig.listed;
  static constexpr int kAtOnce = core::clamp(Shared<kConfig>::kSpareStages, 1, 4);

  HEEDFUL_DEVICE int32_t cluster() const { return static_cast<int32_t>(blockIdx.x >> (parameters_.cluster - 1)); }
  HEEDFUL_DEVICE ItemOf<kConfig>& item() const { return shared_.items[state_.index()]; }

  HEEDFUL_DEVICE void make_item(Item& own, int32_t index) const {
    constexpr plan::Rules kRules = kConfig.general ? plan::Rules::kAll : plan::Rules::kWindow;
    call_.tasks.template make_queued_item<kRules, !kSkipsKeys>(own.work, problem_, cursor_.queue.order.place(index),
                                                               parameters_.key_grid, kConfig.tile_keys);
  }

  // The whole warp reads one item's ranges and squares.
  HEEDFUL_DEVICE void describe_visited(int32_t index, int32_t segment) const {
    if (arch::lane() == 0) make_item(item(), index);
    gpu::VisitedTiles::narrow_item<kConfig.tile_keys>(parameters_, item());
    if (arch::lane() == 0) describe(item(), segment);
    __syncwarp();
  }

  // An item whose queries do not share a union comes once for each of them.
  HEEDFUL_DEVICE void describe_listed(int32_t index, int32_t first_query, int32_t segment) const {
    ListedItem& own = item();
    if (arch::lane() == 0) make_item(own, index);
    __syncwarp();
    const auto& listed = static_cast<const ListedParameters&>(parameters_);
    own.pass.resolve<arch::kWarpThreads>(listed, call_.errors, own.work.sequence);
    const int32_t next_pass = own.pass.take<kConfig.tile_keys>(listed, call_, own.work, first_query);
    if (arch::lane() == 0) {
      own.next_pass = next_pass;
      describe(own, segment);
    }
    __syncwarp();
  }

  HEEDFUL_DEVICE void describe(Item& own, int32_t segment) const {
    core::WorkItem& work = own.work;
    own.segment = plan::keep_segment(work, segment, kConfig.tile_keys);
    own.tiles = work.tiles.count();
    own.scale = tile::ScoreScale::of(problem_, work);
    own.inner = kConfig.general || own.scale.factor == 1.0F ? work.inner : core::TileRange{};
    own.out_factor = tile::output_scale(problem_.scales, work);
  }

  // Waits until the K producer asks for the next item. A short item would ask too late, so the item before asks for it.
  HEEDFUL_DEVICE void wait_until_wanted() const {
    if constexpr (Shared<kConfig>::kSpareStages > 0 && kConfig.stages_output()) {
      const ItemState<kConfig> previous = state_.advanced((2 * kConfig.item_stages()) - 1);
      shared_.item_wanted[previous.index()].wait(previous.phase());
      if (arch::uniform(item().tiles) < kLookaheadTiles) return;
    }
    shared_.item_wanted[state_.index()].wait(state_.phase());
  }

  // A cluster's first CTA draws for both.
  HEEDFUL_DEVICE int32_t draw(int32_t index, bool has_more_of_it) const {
    Barrier& received = shared_.index_received[state_.index()];
    int32_t& mailbox = shared_.next_index[state_.index()];
    if (arch::cluster_rank() != 0) {
      if (arch::lane() == 0) received.arrive_expecting(sizeof(mailbox));
      __syncwarp();
      received.wait(state_.phase());
      return mailbox;
    }
    if (arch::lane() == 0) {
      if (!has_more_of_it) index = cursor_.draw(call_);
      if (parameters_.cluster > 1) received.send(&mailbox, index, 1);
    }
    __syncwarp();
    return arch::uniform(index);
  }

  const Parameters& parameters_;
  const gpu::Call& call_;
  const core::Problem& problem_;
  Shared<kConfig>& shared_;
  gpu::QueueCursor& cursor_;
  ItemState<kConfig> state_;
};

}  // namespace heedful::sm90::prefill
