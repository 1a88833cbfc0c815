// The item warp cuts the pair's stretch into items, and loads the block's rows of their queries. Both blocks' warps
// come to the same items without a word between them.
#pragma once

#include "cuda/common/list_partials.cuh"
#include "cuda/sm100/shared.cuh"

namespace heedful::sm100 {

template <DType kType>
class SchedulerWarp {
 public:
  HEEDFUL_DEVICE SchedulerWarp(const Parameters& parameters, Shared<kType>& shared)
      : parameters_(parameters), call_(parameters.call), problem_(call_.problem), shared_(shared) {}

  HEEDFUL_DEVICE void run() {
    const uint32_t first_head_group = blockIdx.x / kCtas;
    const bool lists_partials = parameters_.partials != nullptr && arch::cluster_rank() == kLeader;
    if (lists_partials && arch::lane() == 0)
      gpu::start_partial_list(*parameters_.partials, call_, shared_.range, first_head_group);
    __syncwarp();
    auto walk = gpu::RangeWalk::along(shared_.range, first_head_group);
    PipelineState<1> queries;
    for (ItemQueue::State cursor;; cursor.advance(), queries.advance()) {
      shared_.items.publish(cursor, [&](gpu::DecodeItem& item) {
        walk.make_next_item<kTileKeys>(call_, shared_.range, parameters_.key_grid, item);
        if (item.work.sequence == gpu::DecodeItem::kNoMore) return;
        gpu::ensure_a_tile(item);
        if (lists_partials) gpu::list_partial(*parameters_.partials, call_, shared_.range, item);
      });
      const gpu::DecodeItem* const item = shared_.items.open(cursor);
      const auto wait_for_room = [&] { shared_.queries.empty.wait(queries.phase() ^ 1U); };
      if (item == nullptr) return wait_for_room();  // no arrival may land in a block that has ended
      load_queries(item->work, wait_for_room);
      if (problem_.rotary && item->work.len_k != 0) rotate_queries(item->work);
      tell_leader(shared_.queries.full);
    }
  }

 private:
  using Rows = tile::GatheredRows<kCtaRows>;

  // A sequence's queries as a cache, whose pages are its tokens and whose slots are their heads.
  static HEEDFUL_DEVICE core::HeadTensor by_token(const core::HeadTensor& queries, int32_t outer) {
    return {.data = queries.row(outer, 0, 0),
            .outer_stride = queries.token_stride,
            .token_stride = queries.head_stride,
            .dtype = queries.dtype};
  }

  // Rows with no query become zeros.
  template <class Wait>
  HEEDFUL_DEVICE void load_queries(const core::WorkItem& item, Wait wait_for_room) const {
    const Rows rows([&](int index) {
      const tile::Row row = rows_of_cta(call_).at(item, index);
      return core::CachePlace{row.live ? row.out_token : Rows::kNowhere, row.head};
    });
    const core::HeadTensor latents = by_token(problem_.q_latent, item.rows.outer);
    const core::HeadTensor ropes = by_token(problem_.q, item.rows.outer);
    const tile::ByteRange latent_bytes{0, problem_.shape.dim_v * Shared<kType>::kElementBytes};
    const tile::ByteRange rope_bytes{0, problem_.shape.dim * Shared<kType>::kElementBytes};
    rows.prefetch(latents, 0, latent_bytes);
    rows.prefetch(ropes, 0, rope_bytes);
    wait_for_room();
    rows.copy<typename Shared<kType>::Latents>(latents, 0, latent_bytes, shared_.q_latent.address());
    rows.copy<Ropes>(ropes, 0, rope_bytes, shared_.q_rope.address());
    arch::cp_async_wait_all();
    __syncwarp();
  }

  HEEDFUL_DEVICE void rotate_queries(const core::WorkItem& item) const {
    const DType stored = core::is_fp8(kType) ? problem_.q.dtype : kType;
#pragma unroll 1
    for (int first = 0; first < kCtaRows; first += tile::kWarpRows) {
      const tile::Row row = rows_of_cta(call_).at(item, first + (arch::lane() % tile::kWarpRows));
      const int32_t position = row.live ? tile::rotary_position(problem_.rotary, item, row) : -1;
      const auto channels_of = [&](int index) {
        return [&, index](int channel) {
          return shared_.q_rope.at(first + index, channel * Shared<kType>::kElementBytes);
        };
      };
      tile::rotate_rows<4, 2>(channels_of, stored, problem_.rotary, position, call_.queries_vectorized);
    }
  }

  const Parameters& parameters_;
  const gpu::DecodeCall& call_;
  const core::Problem& problem_;
  Shared<kType>& shared_;
};

}  // namespace heedful::sm100
