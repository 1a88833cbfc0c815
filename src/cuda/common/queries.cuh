// Loads an item's queries into swizzled tiles of a 16-bit type. at(row, byte) gives an address in them. Only with
// kStacks can the item be a stack.
#pragma once

#include "cuda/common/items.cuh"
#include "cuda/common/stacks.cuh"
#include "cuda/tile/channels.cuh"

namespace heedful::gpu {

// Converts the live rows from `stored` to `type`, after any RoPE. `threads` divide the work. With kLatent this loads
// MLA's q_latent, to which RoPE never applies.
template <bool kLatent, bool kStacks, class At>
HEEDFUL_DEVICE void convert_queries(At at, core::DType stored, core::DType type, const Call& call,
                                    const core::WorkItem& item, core::Slice threads) {
  const core::Problem& problem = call.problem;
  const core::HeadTensor& source = kLatent ? problem.q_latent : problem.q;
  const int32_t dim = kLatent ? problem.shape.dim_v : problem.shape.dim;
  const bool rotates = !kLatent && problem.rotary;
  const int live_rows = count_live_rows(item, call.packing());
  tile::with_vec_length(call.queries_vectorized, [&]<int kVec>() {
    const int pieces = tile::HeadPiece<kVec>::count(dim);
#pragma unroll 1
    for (int index = threads.index; index < live_rows * pieces; index += threads.count) {
      const int row_index = index / pieces;
      const tile::Row row = rows_from(call, 0).at(item, row_index);
      tile::HeadPiece<kVec> piece(index % pieces, dim, problem.rotary, rotates);
      const int32_t position = rotates ? tile::rotary_position(problem.rotary, item, row) : 0;
      piece.load_rotated(tile::RowChannels(source, query_place<kStacks>(call, item, row), row.head), stored, position);
      if (rotates) piece.round_if_fp8(stored);
      piece.store([&](int channel) { return at(row_index, 2 * channel); }, type);
    }
  });
}

// Fills `rows` rows of kChannels, with zeros in those that have no query and past the dim. All of the CTA's kThreads
// call this, and the rows are there after the next wait for cp.async and barrier. Unless kConverts, the queries must be
// of `type` in whole chunks, with no RoPE.
template <int kChannels, int kThreads, bool kLatent, bool kConverts, bool kStacks, class At>
HEEDFUL_DEVICE void load_queries(At at, int rows, core::DType stored, core::DType type, const Call& call,
                                 const core::WorkItem& item) {
  constexpr int kRowThreads = arch::kChunksPerPanelRow;
  const core::Problem& problem = call.problem;
  const core::HeadTensor& source = kLatent ? problem.q_latent : problem.q;
  const int32_t dim = kLatent ? problem.shape.dim_v : problem.shape.dim;
  const bool converts = kConverts && (dim % kVecChannels != 0 || stored != type || (!kLatent && problem.rotary));
  const int chunks = converts ? 0 : dim / kVecChannels;
#pragma unroll 1
  for (int index = threadIdx.x / kRowThreads; index < rows; index += kThreads / kRowThreads) {
    const tile::Row row = rows_from(call, 0).at(item, index);
    const core::CachePlace place = query_place<kStacks>(call, item, row);
    const auto* const channels =
        static_cast<const uint16_t*>(source.data) + source.offset(place.outer, place.token, row.head);
#pragma unroll
    for (int first = 0; first < kChannels / kVecChannels; first += kRowThreads) {
      const int chunk = first + static_cast<int>(threadIdx.x % kRowThreads);
      arch::cp_async_bytes(arch::shared_address(at(index, chunk * arch::kChunkBytes)),
                           channels + (chunk * kVecChannels), row.live && chunk < chunks ? arch::kChunkBytes : 0);
    }
  }
  if constexpr (kConverts) {
    if (!converts) return;
    arch::cp_async_wait_all();
    __syncthreads();
    convert_queries<kLatent, kStacks>(at, stored, type, call, item, {static_cast<int>(threadIdx.x), kThreads});
  }
}

}  // namespace heedful::gpu
