// Loads an item's queries into a swizzled tile, applying RoPE and converting them to the type of the QK GEMM.
#pragma once

#include "cuda/common/decode_item.cuh"

namespace heedful::gpu {

// `threads` divide the work. Only with an FP8 cache can the queries be stored in a type other than kType. With kLatent
// this loads MLA's q_latent, to which RoPE never applies.
template <core::DType kType, bool kFp8Cache, bool kLatent = false, class Tile>
HEEDFUL_DEVICE void load_queries(Tile& queries, const DecodeCall& call, const core::WorkItem& item,
                                 core::Slice threads) {
  const core::Problem& problem = call.problem;
  const core::HeadTensor& source = kLatent ? problem.q_latent : problem.q;
  const int32_t dim = kLatent ? problem.shape.dim_v : problem.shape.dim;
  const core::DType stored = kFp8Cache && kType == core::DType::kFloat16 ? source.dtype : kType;
  const bool rotates = !kLatent && problem.rotary;
  const int live_rows = count_live_rows(item, call.schedule.packing);
  tile::with_vec_length(call.queries_vectorized, [&]<int kVec>() {
    const int pieces = tile::HeadPiece<kVec>::count(dim);
#pragma unroll 1
    for (int index = threads.index; index < live_rows * pieces; index += threads.count) {
      const int row_index = index / pieces;
      const tile::Row row = rows_from(call, 0).at(item, row_index);
      tile::HeadPiece<kVec> piece(index % pieces, dim, problem.rotary, rotates);
      const int32_t position = rotates ? tile::rotary_position(problem.rotary, item, row) : 0;
      piece.load_rotated(tile::RowChannels(source, {item.rows.outer, row.out_token}, row.head), stored, position);
      if (rotates) piece.round_if_fp8(stored);
      piece.store([&](int channel) { return queries.at(row_index, 2 * channel); }, kType);
    }
  });
}

}  // namespace heedful::gpu
