// The scheduler warp makes the cluster's items, loads the CTA's rows of their queries, and
// applies RoPE. Both CTAs' scheduler warps compute the same items, so they need not communicate.
#pragma once

#include "cuda/sm100/shared.cuh"
#include "cuda/tile/channels.cuh"

namespace heedful::sm100 {

template <DType kType>
class SchedulerWarp {
 public:
  HEEDFUL_DEVICE SchedulerWarp(const Parameters& parameters, Shared<kType>& shared)
      : parameters_(parameters), call_(parameters.call), problem_(call_.problem), shared_(shared) {}

  HEEDFUL_DEVICE void run() {
    PipelineState<1> queries;
    for (ItemQueueState state;; state.advance(), queries.advance()) {
      shared_.items.template publish<kTileKeys>(state, call_, parameters_.key_grid);
      const core::WorkItem* const item = shared_.items.open(state);
      const auto wait_until_empty = [&] { shared_.queries.empty.wait(queries.phase() ^ 1U); };
      // The CTA must not exit while an arrival on `queries.empty` is still to come.
      if (item == nullptr) return wait_until_empty();
      load_queries(*item, wait_until_empty);
      if (problem_.rotary) rotate_queries(*item);
      arrive_in_leader(shared_.queries.full);
    }
  }

 private:
  using Rows = tile::GatheredRows<kCtaRows>;

  // Views a sequence's queries as a paged cache, for the gather: each token is a page, and each head a slot.
  static HEEDFUL_DEVICE core::HeadTensor by_token(const core::HeadTensor& queries, int32_t outer) {
    return {.data = queries.row(outer, 0, 0),
            .outer_stride = queries.token_stride,
            .token_stride = queries.head_stride,
            .dtype = queries.dtype};
  }

  // Rows with no query become zeros.
  template <class Wait>
  HEEDFUL_DEVICE void load_queries(const core::WorkItem& item, Wait wait_until_empty) const {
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
    wait_until_empty();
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
  const gpu::Call& call_;
  const core::Problem& problem_;
  Shared<kType>& shared_;
};

}  // namespace heedful::sm100
