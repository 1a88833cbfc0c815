// Loads an item's queries into a swizzled tile, turned by the rotary embedding and in the type of the QK product.
#pragma once

#include "cuda/sm90/decode/teams.cuh"

namespace heedful::sm90::decode {

// For all consumer warps together.
template <Config kConfig, class Tile>
HEEDFUL_DEVICE void load_queries(Tile& queries, const gpu::DecodeCall& call, const core::WorkItem& item) {
  const core::Problem& problem = call.problem;
  const core::HeadTensor& source = problem.q;
  const int32_t dim = problem.shape.dim;
  const core::DType stored = kConfig.fp8_cache && kConfig.type == core::DType::kFloat16 ? source.dtype : kConfig.type;
  const bool turns = static_cast<bool>(problem.rotary);
  const int live_rows = gpu::count_live_rows(item, call.cut.packing);
  tile::with_run_length(call.queries_in_runs, [&]<int kRun>() {
    const int pieces = tile::HeadPiece<kRun>::count(dim);
#pragma unroll 1
    for (int index = consumer_thread(); index < live_rows * pieces; index += kConsumerThreads) {
      const int row_index = index / pieces;
      const tile::Row row = gpu::rows_from(call, 0).at(item, row_index);
      tile::HeadPiece<kRun> piece(index % pieces, dim, problem.rotary, turns);
      const int32_t position = turns ? tile::rotary_position(problem.rotary, item, row) : 0;
      piece.load_turned(tile::RowChannels(source, {item.rows.outer, row.out_token}, row.head), stored, position);
      if (turns && stored == core::DType::kE4M3) piece.template round_to<core::DType::kE4M3>();
      if (turns && stored == core::DType::kE5M2) piece.template round_to<core::DType::kE5M2>();
      piece.store([&](int channel) { return queries.at(row_index, 2 * channel); }, kConfig.type);
    }
  });
}

}  // namespace heedful::sm90::decode
